"""`ttbundle bench`: put a bundle's server under load with vLLM's own benchmark."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ttbundle.operate.serve import connect
from ttbundle.runtime.base.console import counted, print_table, report, say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.engine import benchmark, tasks
from ttbundle.runtime.launch.environment import base_env
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Load, Speed

_TOKENS = 128
"""The default prompt and answer length, for which Tenstorrent publishes most of its performance targets."""
_USERS = 8
_ROWS = {
    "first_token_ms": "time to first token, ms",
    "tokens_per_second_per_user": "tokens/s per user",
    "latency_ms": "whole request, ms",
}


def bench(
    word: str,
    environ: Mapping[str, str],
    port: int | None,
    users: Sequence[int],
    input_tokens: int | None,
    output_tokens: int | None,
    requests: int | None,
) -> list[Table]:
    """Benchmark a server at each concurrency in `users`: by default 1, a full batch, and published loads."""
    bundle, status, client = connect(word, port, environ)
    launch = launch_of(bundle, environ, Options(profile=status.profile))
    if not bundle.installed:
        hint = "Run ./install.sh, or set VENV as for the server."
        raise Failure(f"{bundle.venv} has no vLLM for this lock", hint)
    served = client.served_models()
    context = served.contexts.get(client.model) or sys.maxsize
    given, made = (asked or min(_TOKENS, context // 4) for asked in (input_tokens, output_tokens))
    if (needed := given + made if client.task.generates else given) > context:
        raise BadUsage(
            f"{needed} tokens do not fit this server's context of {context}",
            "Give a lower --input-tokens or --output-tokens.",
        )
    targets = target_for(bundle.plan.kind).published_speeds(launch, served.mesh)
    published = (load.users for load in targets if load == Load(load.users, given, made))
    users = users or sorted({1, launch.profile.serve.get("max_num_seqs", _USERS), *published})
    loads = [Load(each, given, made) for each in users]
    arguments = partial(benchmark.arguments, client, launch.weights.model_dir, launch.vllm_args)
    commands = [arguments(load, requests or max(8, 4 * load.users)) for load in loads]
    for note in status.notes:  # One note says if the mesh is a mock, whose figures are not a card's.
        say(note)
    with TemporaryDirectory() as scratch:
        env = base_env(launch, Path(scratch), ()) | benchmark.variables(client)
        with in_child(partial(benchmark.measure, commands), bundle.python, env) as measured:
            found = zip(loads, measured(), strict=True)
    return [_result(client.task, load, figures, targets.get(load)) for load, figures in found]


def print_results(results: Sequence[Table]) -> None:
    """Print a table for each load."""
    for result in results:
        target = result["target"] or {}
        rows = [["", *map(str.upper, result["latency_ms"]), "TARGET" if target else ""]]
        for name, title in _ROWS.items():
            if result[name]:
                values = (*result[name].values(), target.get(name))
                rows.append([title, *(f"{value:.1f}" if value else "" for value in values)])
        load = [counted(result["users"], "user"), counted(result["requests"], "request")]
        load += [f"{n} tokens {way}" for way in ("in", "out") if (n := result[f"{way}put_tokens"])]
        report(", ".join(load))
        print_table(rows)
        tokens = f", {rate:.1f} tokens/s" if (rate := result["tokens_per_second"]) else ""
        report(f"In all: {result['requests_per_second']:.2f} requests/s{tokens}\n")


def _result(task: tasks.Task, load: Load, figures: Mapping[str, float], target: Speed | None) -> Table:
    def spread(metric: str) -> dict[str, float]:
        return {name: figures[f"{name}_{metric}_ms"] for name in ("mean", "p50", "p90", "p99")}

    result: Table = {
        "users": load.users,
        "input_tokens": None if task is tasks.TRANSCRIPTION else load.input_tokens,
        "requests": int(figures["completed"]),
        "requests_per_second": figures["request_throughput"],
        "latency_ms": spread("e2el"),
    }
    if not task.generates:
        return dict.fromkeys(("output_tokens", "tokens_per_second", "target", *_ROWS)) | result
    return result | {
        "output_tokens": load.output_tokens,
        "tokens_per_second": figures["output_throughput"],
        "target": target and target._asdict(),
        "first_token_ms": spread("ttft"),
        "tokens_per_second_per_user": {name: 1000 / each for name, each in spread("tpot").items() if each},
    }
