"""`ttbundle bench`: put a bundle's server under load with vLLM's own benchmark."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ttbundle.operate.client import Client
from ttbundle.operate.vllm_bench import run_benchmarks
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.engine import tasks
from ttbundle.runtime.launch.environment import base_env
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch, Load, Speed

PERCENTILES = (50, 90, 99)
_TOKENS = 128
"""Tenstorrent publishes most targets for this many in, and as many out."""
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


class Request(NamedTuple):
    """What the user has chosen. None leaves the choice to us."""

    users: Sequence[int] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    requests: int | None = None


class Result(NamedTuple):
    """The figures of one load. Those about generated tokens are None for a model that generates none."""

    users: int
    input_tokens: int | None
    output_tokens: int | None
    requests: int
    requests_per_second: float
    latency_ms: Mapping[str, float]
    first_token_ms: Mapping[str, float] | None = None
    tokens_per_second_per_user: Mapping[str, float] | None = None
    tokens_per_second: float | None = None
    target: Mapping[str, float | None] | None = None


def bench(client: Client, request: Request, environ: Mapping[str, str]) -> list[Result]:
    """Measure a server at each number of users."""
    launch = launch_of(client.bundle, environ, Options(profile=client.status.profile))
    if not client.bundle.installed:
        raise Failure(
            f"{client.bundle.venv} has no vLLM for this lock",
            "Run ./install.sh, or set VENV as for the server.",
        )
    task = client.task()
    with client.open("/v1/models") as response:
        mesh, context = response.getheader("x-ttbundle-mesh"), json.load(response)["data"][0]["max_model_len"]
    targets = target_for(client.bundle.plan.kind).published_speeds(launch, mesh)
    loads = _loads(request, task, context, launch, targets)
    commands = [_arguments(client, launch, task, load, request) for load in loads]
    for note in client.status.notes:  # A mock's figures must not pass for a card's.
        say(note)
    with TemporaryDirectory() as scratch:
        # With no plugin, nothing in this process could open a device.
        env = base_env(launch, Path(scratch), ()) | {"VLLM_PLUGINS": "", "VLLM_LOGGING_LEVEL": "ERROR"}
        env |= {"OPENAI_API_KEY": client.key, "TRANSFORMERS_VERBOSITY": "error", "TORCH_LOGS": "-all"}
        with in_child(partial(run_benchmarks, commands), client.bundle.python, env) as measured:
            found = measured()
    return [
        _result(task, load, figures, targets.get(load)) for load, figures in zip(loads, found, strict=True)
    ]


def _loads(
    request: Request, task: tasks.Task, context: int, launch: Launch, targets: Mapping[Load, Speed]
) -> list[Load]:
    """By default one user, then a full batch, and any other number that has a target at these lengths."""
    usual = min(_TOKENS, context // 4)
    given, made = request.input_tokens or usual, request.output_tokens or usual
    if given + made * task.generates > context:
        raise BadUsage(
            f"{given + made * task.generates} tokens do not fit this server's context of {context}",
            "Give a lower --input-tokens or --output-tokens.",
        )
    published = (load.users for load in targets if (load.input_tokens, load.output_tokens) == (given, made))
    users = request.users or sorted({1, launch.profile.serve.get("max_num_seqs", _USERS), *published})
    return [Load(count, given, made) for count in users]


def _arguments(client: Client, launch: Launch, task: tasks.Task, load: Load, request: Request) -> list[str]:
    backend, dataset = _BACKENDS[task.name]
    options = {
        "--backend": backend,
        "--dataset-name": dataset,
        "--base-url": client.status.url,
        "--endpoint": task.route,
        "--model": client.status.model,
        "--tokenizer": launch.weights.model_dir,
        "--max-concurrency": load.users,
        "--num-prompts": request.requests or max(8, 4 * load.users),
        "--random-input-len": load.input_tokens,
        "--random-output-len": load.output_tokens,
        "--percentile-metrics": "ttft,tpot,e2el",
        "--metric-percentiles": ",".join(map(str, PERCENTILES)),
    }
    if task.generates:
        options["--temperature"] = 0  # A drafter takes nothing else.
    flags = ["--insecure", *(flag for flag in launch.vllm_args if flag == "--trust-remote-code")]
    return [*(f"{flag}={value}" for flag, value in options.items()), *flags]


def _result(task: tasks.Task, load: Load, figures: Mapping[str, Any], target: Speed | None) -> Result:
    def spread(metric: str) -> dict[str, float]:
        return {
            name: figures[f"{name}_{metric}_ms"] for name in ("mean", *(f"p{each}" for each in PERCENTILES))
        }

    reads_text = task is not tasks.TRANSCRIPTION
    result = Result(
        users=load.users,
        input_tokens=load.input_tokens if reads_text else None,
        output_tokens=None,
        requests=figures["completed"],
        requests_per_second=figures["request_throughput"],
        latency_ms=spread("e2el"),
    )
    if not task.generates:
        return result
    return result._replace(
        output_tokens=load.output_tokens,
        first_token_ms=spread("ttft"),
        tokens_per_second_per_user={name: 1000 / each for name, each in spread("tpot").items() if each},
        tokens_per_second=figures["output_throughput"],
        target=target and target._asdict(),
    )
