"""vLLM's own benchmark, `vllm bench serve`: its arguments, and running it in the installed environment."""

import asyncio
import io
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.progress import Progress
from ttbundle.runtime.engine import tasks
from ttbundle.runtime.engine.client import Client

_SPEECH_TOKENS = 64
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


def variables(client: Client) -> dict[str, str]:
    """Return the benchmark's environment variables. Plugins are turned off, so it cannot open a device."""
    return _QUIET | {"VLLM_PLUGINS": "", "OPENAI_API_KEY": client.key}


def arguments(
    client: Client, model_dir: Path, served_with: Sequence[str], load: tuple[int, int, int], requests: int
) -> list[str]:
    """Return one run's arguments. `served_with` are the server's, and `load` is (users, tokens in, out)."""
    users, input_tokens, output_tokens = load
    backend, dataset = _BACKENDS[client.task.name]
    options = {
        "--backend": backend,
        "--dataset-name": dataset,
        "--base-url": client.url,
        "--endpoint": client.task.route,
        "--model": client.model,
        "--tokenizer": model_dir,
        "--max-concurrency": users,
        "--num-prompts": requests,
        "--random-input-len": input_tokens,
        "--random-output-len": output_tokens,
        "--percentile-metrics": "ttft,tpot,e2el",
        "--metric-percentiles": "50,90,99",
    }
    if client.task.generates:
        options["--temperature"] = 0  # A server with a drafter refuses sampling.
    trust = [flag for flag in served_with if flag == "--trust-remote-code"]
    return [*(f"{flag}={value}" for flag, value in options.items()), "--insecure", "--save-detailed", *trust]


def measure(commands: Sequence[Sequence[str]]) -> list[dict[str, float]]:
    """Run `vllm bench serve` with each list of arguments. This runs in the bundle's Python, where vLLM is."""
    say("Loading vLLM's benchmark")
    with Progress() as progress:
        serve: Any = import_module("vllm.benchmarks.serve")
        parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
        serve.add_cli_args(parser)
        # Warm up with one request, since the first of a given length may compile kernels.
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

    serve.tqdm = bar  # vLLM's own progress bars have no label, and stay on the screen.
    # A new seed gives new prompts. Repeated ones would hit the server's prefix cache.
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
    # Return plain floats: the result is pickled, and the parent process has no numpy.
    return {name: float(value) for name, value in figures.items() if isinstance(value, int | float)}
