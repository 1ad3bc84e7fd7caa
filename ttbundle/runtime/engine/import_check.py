"""The part of the import check that runs inside the installed environment."""

import faulthandler
import gc
import io
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.processes import openmp_entry
from ttbundle.runtime.bundle import UNCOMPILED
from ttbundle.runtime.bundle.plan import Adapter
from ttbundle.runtime.engine.diagnosis import place_among
from ttbundle.runtime.engine.hooks import is_booted_version
from ttbundle.runtime.engine.serve import parse, use_socket

_SECONDS = 600


class ModelToCheck(NamedTuple):
    """What a target's check is told about the model."""

    adapter: Adapter | None
    architectures: Sequence[str]
    """From the model's config. It is empty if there is an adapter, or if the config could not be read."""
    config: Mapping[str, Any]
    """`[target.config]`."""


class _Listener:
    """An import finder that finds nothing. It notes each module and distribution that is looked for."""

    def __init__(self) -> None:
        self.names = {"sitecustomize"}  # Python has looked for that already.

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        self.names.add(name.partition(".")[0])

    def find_distributions(self, context: object = None) -> tuple[()]:
        self.names.add(getattr(context, "name", None) or "")
        return ()


def find_problems(
    target_check: str, model: ModelToCheck, profiles: Mapping[str, Sequence[str]]
) -> tuple[list[Failure], set[str]]:
    """Run the target's check, named as `module:function`, and have vLLM parse each profile's arguments.

    Return the problems, and the names of the modules and distributions that were looked for, found or not.
    """
    sys.meta_path.insert(0, listener := _Listener())
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SECONDS, exit=True)
    gc.disable()
    # This interpreter is isolated and so ignores PYTHONPATH, which the server honours.
    sys.path[:0] = os.environ["PYTHONPATH"].split(":")
    # If the install put off compiling, write bytecode for these imports, which the first start needs too.
    sys.dont_write_bytecode = not Path(sys.prefix, UNCOMPILED).exists()
    problems: list[Failure] = []
    try:
        if target_check:
            module, _, function = target_check.partition(":")
            for problem in getattr(import_module(module), function)(model):
                problems.append(problem)
        if profiles:
            with step("vLLM does not import", "Check that the spec's packages fit its version of vLLM."):
                from vllm.entrypoints.cli import serve  # noqa: F401
        # Check each distinct argument list once, under the name of the first profile that has it.
        for args, profile in {tuple(args): name for name, args in reversed(list(profiles.items()))}.items():
            _check_arguments(profile, args)
    except Failure as failure:
        problems.append(failure)
    openmp_entry(os.getpid()).unlink(missing_ok=True)
    return problems, listener.names | {name.partition(".")[0] for name in list(sys.modules)}


@contextmanager
def step(problem: str, hint: str) -> Iterator[None]:
    """Turn any exception into a Failure that starts with `problem`."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"{problem}: {describe_error(error)}", hint) from None


def describe_error(error: Exception) -> str:
    """Return an exception's type and text, and the place that its reader should look at."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames, text = [(error.filename, error.lineno or 0)], error.msg
    return f"{type(error).__name__}{text and ': '}{text}{place_among(frames)}"


def _check_arguments(profile: str, argv: Sequence[str]) -> None:
    from vllm.entrypoints.cli import serve

    problem = f"vLLM refuses the arguments of profile {profile}"
    hint, said = "Fix [serve] in the spec, and build again.", io.StringIO()
    try:
        with step(problem, hint), redirect_stderr(said):
            args = parse(argv)
            serve.ServeSubcommand().validate(args)
            use_socket(None)
            if is_booted_version():
                serve.setup_server(args, reuse_port=False)  # It checks the names of the parsers.
    except SystemExit:
        raise Failure(f"{problem}: {said.getvalue().rpartition('error: ')[2].strip()}", hint) from None
