"""Runs inside the installed environment: the checks of `runtime.proof`. It leaves verdict.json."""

from __future__ import annotations

import gc
import io
import json
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import openmp_entry
from ttbundle.runtime.engine import NO_COMPILER, PARSE_ONLY
from ttbundle.runtime.engine.shortcuts import shortcuts


@contextmanager
def step(problem: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"{problem}: {type(error).__name__}: {error}{_place(error)}", hint) from None


def _place(error: Exception) -> str:
    """The author's own line, if there is one. A SyntaxError names its place itself."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
    last = ([frame for frame in frames if "/vllm_models/" in frame.filename] or frames)[-1]
    if isinstance(error, SyntaxError) or "/.ttbundle/" in last.filename:
        return ""
    return f" ({last.filename}, line {last.lineno})"


def _parse(profile: str, args: Sequence[str]) -> None:
    problem, hint = (
        f"vLLM refuses the arguments of profile {profile}",
        "Mend [serve] in the spec, and build again.",
    )
    sys.argv[1:], said = args, io.StringIO()
    try:
        with step(problem, hint), redirect_stderr(said):
            runpy.run_module("ttbundle.runtime.server", run_name="__main__")
    except SystemExit:
        raise Failure(f"{problem}: {said.getvalue().rpartition('error: ')[2].strip()}", hint) from None


def main() -> None:
    gc.disable()
    task, verdict = json.load(sys.stdin), None
    os.environ.update({PARSE_ONLY: "1", NO_COMPILER: "1"})
    try:
        with shortcuts():
            if task["check"]:
                module, _, function = task["check"].partition(":")
                getattr(import_module(module), function)(task["adapter"])
            if task["profiles"]:
                with step("vLLM does not import", "Check that the spec's packages fit its version of vLLM."):
                    from vllm.entrypoints.cli import serve  # noqa: F401
        # Profiles that differ only in their variables have the same arguments.
        for args, profile in {tuple(args): name for name, args in reversed(task["profiles"].items())}.items():
            _parse(profile, args)
    except Failure as failure:
        verdict = [failure.message, failure.hint]
    Path("verdict.json").write_text(json.dumps(verdict))
    openmp_entry(os.getpid()).unlink(missing_ok=True)
    os._exit(0)  # Tearing down torch and ttnn takes seconds.


if __name__ == "__main__":
    main()
