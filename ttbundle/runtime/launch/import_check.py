"""The last step of an install: check that the server could start, before anyone waits for a device."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.console import say, say_verbose
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.base.progress import Phase, Progress
from ttbundle.runtime.bundle import UNCHECKED, Bundle
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.engine.arguments import merged_json
from ttbundle.runtime.engine.command import arguments_in
from ttbundle.runtime.engine.import_check import ModelToCheck, find_problems
from ttbundle.runtime.launch.environment import private_dir
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import LaunchPlan, launch_of, preview
from ttbundle.runtime.packages.passes import has_passed, remember_pass
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import ImportCheck, Launch
from ttbundle.runtime.weights.prepare import model_config

_SHOWN_LINES = 12
_CHECKING = "Checking that the server can start"


class _Interrupted(BaseException):
    """Aborts the block when the check fails. It is not a Failure, which the block might catch and handle."""


def check_imports(bundle: Bundle, environ: Mapping[str, str]) -> None:
    """Import what the server would, and raise one Failure that lists all that is wrong."""
    with _checking(bundle, environ) as verdict:
        verdict()


@contextmanager
def checking_meanwhile(bundle: Bundle, environ: Mapping[str, str]) -> Iterator[None]:
    """Run the check alongside the block, and wait for it at the end. A failure aborts the block at once."""
    failures: list[Failure | OSError] = []

    def watch(verdict: Callable[[], None]) -> None:
        try:
            verdict()
        except (Failure, OSError) as failure:
            failures.append(failure)
            signal.pthread_kill(main_thread, signal.SIGRTMIN)

    def interrupt(*_: object) -> None:
        if failures:
            raise _Interrupted

    main_thread = threading.get_ident()
    with _checking(bundle, environ) as verdict, Progress() as progress:
        with suppress(_Interrupted):
            signal.signal(signal.SIGRTMIN, interrupt)
            try:
                (watcher := threading.Thread(target=watch, args=(verdict,), daemon=True)).start()
                yield
                progress.publish(Phase(_CHECKING))
                watcher.join()
            finally:
                signal.signal(signal.SIGRTMIN, lambda *_: None)  # Not SIG_IGN, which children would inherit.
        if failures:
            raise failures[0]


@contextmanager
def _checking(bundle: Bundle, environ: Mapping[str, str]) -> Iterator[Callable[[], None]]:
    """Start the check, unless it has passed before, and yield a function that waits for its verdict."""
    check = target_for(bundle.plan.kind).import_check(bundle)
    passes = open_store(environ).import_checks / _key(bundle)
    if has_passed(bundle, passes):
        yield lambda: None
    else:
        say(_CHECKING)
        with suppress(OSError):  # This file makes each start repeat the check until it passes.
            (bundle.venv / UNCHECKED).touch()
        make_private(private_dir(environ))
        with (
            tempfile.TemporaryDirectory(dir=private_dir(environ), prefix="") as scratch,
            _running(bundle, environ, check, Path(scratch), passes) as verdict,
        ):
            yield verdict
    with suppress(OSError):
        (bundle.venv / UNCHECKED).unlink()
    if check.blocker:
        say(f"It cannot serve yet: {check.blocker}")


def _key(bundle: Bundle) -> str:
    """Return the cache key of a passed check: a digest of all its inputs except the packages.

    The numbers and booleans in `[serve]` are left out, since the schema has validated them.
    """
    plan = bundle.plan
    code = {name: sha256 for name, sha256 in read_recipe_files(bundle.root).items() if name.endswith(".py")}
    profiles = [
        [
            each.args,
            each.env,
            each.config,
            [value for value in each.serve.items() if isinstance(value[1], str)],
        ]
        for each in plan.profiles.values()
    ]
    return digest_of([code, str(plan.adapter or plan.weights), profiles, os.confstr("CS_GNU_LIBC_VERSION")])


def _trial(bundle: Bundle, scratch: Path, options: Options) -> tuple[Launch, LaunchPlan]:
    """Plan a launch that ignores the caller's environment, and writes only in `scratch`."""
    launch = launch_of(replace(bundle, state=scratch), {}, options)._replace(private_dir=scratch)
    return launch, preview(launch, options)


@contextmanager
def _running(
    bundle: Bundle, environ: Mapping[str, str], check: ImportCheck, scratch: Path, passes: Path
) -> Iterator[Callable[[], None]]:
    trials = {
        name: _trial(bundle, scratch, Options(profile=name, target=check.options))
        for name in bundle.plan.profiles
    }
    launch, plan = next(iter(trials.values()))
    lay_out(plan)
    by_architecture = check.by_architecture and not bundle.plan.adapter
    architectures = _architectures(launch, environ) if by_architecture else ()
    model = ModelToCheck(bundle.plan.adapter, architectures, launch.profile.config)
    profiles = {} if check.blocker else {name: arguments_in(each.argv) for name, (_, each) in trials.items()}
    work, output = partial(find_problems, check.check, model, profiles), scratch / "output"

    def verdict() -> None:
        try:
            problems, asked_for = result()
        except Failure as crash:
            tail = "\n".join(output.read_text(errors="replace").splitlines()[-_SHOWN_LINES:])
            raise Failure(
                f"importing the server's code crashed or hung ({crash.message}):\n{tail}",
                "Check that the bundle's wheels fit this host and each other.",
            ) from None
        say_verbose(output.read_text(errors="replace"))
        if problems:
            messages = [problem.message for problem in problems]
            listing = "\n  ".join([f"the server could not start, for {len(messages)} reasons:", *messages])
            hints = dict.fromkeys(problem.hint for problem in problems)
            raise Failure(listing if messages[1:] else messages[0], "\n".join(hints))
        if architectures or not by_architecture:
            remember_pass(bundle, passes, asked_for)

    with (
        output.open("wb") as log,
        in_child(work, bundle.python, plan.env, cwd=plan.cwd, stderr=log) as result,
    ):
        yield verdict


def _architectures(launch: Launch, environ: Mapping[str, str]) -> Sequence[str]:
    """Return the architectures that vLLM will see. At most the model's config is fetched for this."""
    try:
        if not (found := merged_json(launch.vllm_args, "--hf-overrides").get("architectures")):
            found = model_config(launch.bundle, environ)["architectures"]
        return [str(name) for name in found]
    except (Failure, OSError, ValueError, LookupError, TypeError) as error:
        say(f"The model's code is not checked, as its architecture is unknown: {error}")
        return ()
