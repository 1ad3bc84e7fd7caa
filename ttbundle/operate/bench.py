"""`ttbundle bench`: put a bundle's server under load with vLLM's own benchmark."""

from __future__ import annotations

import asyncio
import io
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from ttbundle.operate.serve import connect
from ttbundle.runtime.base.console import print_table, report, say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.base.progress import Progress
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.engine import tasks
from ttbundle.runtime.engine.client import Client
from ttbundle.runtime.launch.environment import base_env
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch, Load, Speed

_TOKENS = 128
"""Tenstorrent publishes most targets for this many in, and as many out."""
_SPEECH_TOKENS = 64
_USERS = 8
_BACKENDS = {
    tasks.CHAT.name: ("openai-chat", "random"),
    tasks.COMPLETION.name: ("openai", "random"),
    tasks.EMBEDDING.name: ("openai-embeddings", "random"),
    tasks.RERANKING.name: ("vllm-rerank", "random-rerank"),
    tasks.TRANSCRIPTION.name: ("openai-audio", "custom_audio"),
    tasks.POOLING.name: ("vllm-pooling", "random"),
}
"""vLLM's names for each task's client, and for its kind of input."""
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error", "TORCH_LOGS": "-all"}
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
    """Measure a server at each number of users: by default one, a full batch, and any that has a target."""
    bundle, status, client = connect(word, port, environ)
    launch = launch_of(bundle, environ, Options(profile=status.profile))
    if not bundle.installed:
        hint = "Run ./install.sh, or set VENV as for the server."
        raise Failure(f"{bundle.venv} has no vLLM for this lock", hint)
    listing = client.listing()
    context = listing.contexts.get(client.model) or sys.maxsize
    given, made = (asked or min(_TOKENS, context // 4) for asked in (input_tokens, output_tokens))
    if (needed := given + made * client.task.generates) > context:
        raise BadUsage(
            f"{needed} tokens do not fit this server's context of {context}",
            "Give a lower --input-tokens or --output-tokens.",
        )
    targets = target_for(bundle.plan.kind).published_speeds(launch, listing.mesh)
    published = (load.users for load in targets if load == Load(load.users, given, made))
    users = users or sorted({1, launch.profile.serve.get("max_num_seqs", _USERS), *published})
    loads = [Load(each, given, made) for each in users]
    commands = [_arguments(client, launch, load, requests or max(8, 4 * load.users)) for load in loads]
    for note in status.notes:  # A mock's figures must not pass for a card's.
        say(note)
    with TemporaryDirectory() as scratch:
        # With no plugin, nothing in that process could open a device.
        env = (
            base_env(launch, Path(scratch), ()) | _QUIET | {"VLLM_PLUGINS": "", "OPENAI_API_KEY": client.key}
        )
        with in_child(partial(_run_in_bundle, commands), bundle.python, env) as measured:
            found = zip(loads, measured(), strict=True)
    return [_result(client.task, load, figures, targets.get(load)) for load, figures in found]


def print_results(results: Sequence[Table]) -> None:
    """Print a table for each load."""
    for result in results:
        target = result["target"] or {}
        rows = [["", *map(str.upper, result["latency_ms"]), "TARGET" * bool(target)]]
        for name, title in _ROWS.items():
            if result[name]:
                values = (*result[name].values(), target.get(name))
                rows.append([title, *(f"{value:.1f}" if value else "" for value in values)])
        load = [f"{result['users']} user{'s' * (result['users'] > 1)}", f"{result['requests']} requests"]
        load += [f"{n} tokens {way}" for way in ("in", "out") if (n := result[f"{way}put_tokens"])]
        report(", ".join(load))
        print_table(rows)
        tokens = f", {rate:.1f} tokens/s" if (rate := result["tokens_per_second"]) else ""
        report(f"In all: {result['requests_per_second']:.2f} requests/s{tokens}\n")


def _arguments(client: Client, launch: Launch, load: Load, requests: int) -> list[str]:
    backend, dataset = _BACKENDS[client.task.name]
    options = {
        "--backend": backend,
        "--dataset-name": dataset,
        "--base-url": client.url,
        "--endpoint": client.task.route,
        "--model": client.model,
        "--tokenizer": launch.weights.model_dir,
        "--max-concurrency": load.users,
        "--num-prompts": requests,
        "--random-input-len": load.input_tokens,
        "--random-output-len": load.output_tokens,
        "--percentile-metrics": "ttft,tpot,e2el",
        "--metric-percentiles": "50,90,99",
    }
    if client.task.generates:
        options["--temperature"] = 0  # A drafter takes nothing else.
    trust = [flag for flag in launch.vllm_args if flag == "--trust-remote-code"]
    return [*(f"{flag}={value}" for flag, value in options.items()), "--insecure", "--save-detailed", *trust]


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


def _run_in_bundle(commands: Sequence[Sequence[str]]) -> list[dict[str, float]]:
    """Run `vllm bench serve` with each list of arguments. This runs in the bundle's Python, where vLLM is."""
    say("Loading vLLM's benchmark")
    with Progress() as progress:
        serve: Any = import_module("vllm.benchmarks.serve")
        parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
        serve.add_cli_args(parser)
        # The first request of a length may compile kernels.
        warm_up, *runs = (parser.parse_args(list(command)) for command in (commands[0], *commands))
        warm_up.num_prompts = warm_up.max_concurrency = 1
        if warm_up.dataset_name == "custom_audio":
            serve.get_samples = _speech  # vLLM's own readers of audio need pandas, which no bundle has.
        _run(serve, warm_up, "Warming up", progress)
        return [_run(serve, args, f"Measuring {args.max_concurrency} at once", progress) for args in runs]


def _speech(args: Namespace, _tokenizer: object) -> list[object]:
    sample = import_module("vllm.benchmarks.datasets").SampleRequest
    audio = {"audio": import_module("soundfile").read(tasks.SPEECH)}
    return [sample("", 0, _SPEECH_TOKENS, audio, request_id=str(n)) for n in range(args.num_prompts)]


def _run(serve: Any, args: Namespace, doing: str, progress: Progress) -> dict[str, float]:
    done = count()

    def update(_: int) -> None:
        progress.count(doing, next(done), args.num_prompts, "requests")

    def bar(total: int) -> object:
        update(0)
        return SimpleNamespace(update=update, close=progress.erase)

    serve.tqdm = bar  # Its own bars have no name, and stay on the screen.
    # A prompt that the server has seen would come from its prefix cache.
    args.seed = int.from_bytes(os.urandom(3), "big")
    try:
        with redirect_stdout(io.StringIO()):
            figures = asyncio.run(serve.main_async(args))
    except (ValueError, ImportError) as error:
        raise Failure(f"vLLM's benchmark could not run: {error}") from None
    if failed := args.num_prompts - figures["completed"]:
        cause = next(filter(None, figures.get("errors", ())), "").strip().rpartition("\n")[2]
        raise Failure(
            f"{failed} of {args.num_prompts} requests failed: {cause}", "See `ttbundle logs BUNDLE`."
        )
    # The parent has no numpy to unpickle its numbers with.
    return {name: float(value) for name, value in figures.items() if isinstance(value, int | float)}
