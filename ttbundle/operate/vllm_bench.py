"""The part of `bench` that runs in the bundle's own Python, where vLLM is."""

from __future__ import annotations

import argparse
import asyncio
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from copy import copy
from importlib import import_module
from typing import Any

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine.tasks import SPEECH

_SPEECH_TOKENS = 64


def run_benchmarks(commands: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Run `vllm bench serve` with each list of arguments, and return its figures."""
    say("Loading vLLM's benchmark")
    serve: Any = import_module("vllm.benchmarks.serve")
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    serve.add_cli_args(parser)
    runs = [parser.parse_args(list(command)) for command in commands]
    if runs[0].dataset_name == "custom_audio":
        serve.get_samples = _speech  # vLLM's own readers of audio need pandas, which no bundle has.
    # The first request of a length may compile kernels.
    warm_up = copy(runs[0])
    warm_up.num_prompts, warm_up.disable_tqdm = 1, True
    _run(serve, warm_up)
    return [_run(serve, args) for args in runs]


def _speech(args: argparse.Namespace, _tokenizer: object) -> list[object]:
    sample = import_module("vllm.benchmarks.datasets").SampleRequest
    audio = {"audio": import_module("soundfile").read(SPEECH)}
    return [sample("", 0, _SPEECH_TOKENS, audio, request_id=str(n)) for n in range(args.num_prompts)]


def _run(serve: Any, args: argparse.Namespace) -> dict[str, Any]:
    # A prompt that the server has seen would come from its prefix cache.
    args.seed = int.from_bytes(os.urandom(3), "big")
    args.save_detailed = True
    args.disable_tqdm |= not sys.stderr.isatty()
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
    # The parent has no numpy to unpickle these with.
    return {
        name: json.loads(json.dumps(value))
        for name, value in figures.items()
        if isinstance(value, int | float)
    }
