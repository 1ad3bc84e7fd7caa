"""Running other programs, and functions in other interpreters. None of them outlives this process."""

import copyreg
import os
import pickle
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, TypeVar

from ttbundle.runtime.base.console import say_verbose
from ttbundle.runtime.base.errors import Failure, as_failure
from ttbundle.runtime.base.processes import signal_on_parent_death
from ttbundle.runtime.base.secrets import redact

T = TypeVar("T")
Command = Sequence[str | Path]
_SHOWN_LINES = 12
_SHOWN_WORD = 200
_CHILD = f"import sys; sys.path += sys.argv[1:]; from {__name__} import answer_parent; answer_parent()"


class ProgramFailed(Failure):
    """A program could not start, timed out or exited with an error. `output` is its whole output."""

    output = ""


class ProgramTimedOut(ProgramFailed):
    """A program was killed at its time limit."""


def _shown(command: Command) -> str:
    words = (redact(str(word)) for word in command)
    return shlex.join(word if len(word) <= _SHOWN_WORD else f"{word[:_SHOWN_WORD]}..." for word in words)


def _failed(command: Command, how: str, output: str, kind: type[ProgramFailed] = ProgramFailed) -> Failure:
    tail = "".join(f"\n  {line}" for line in redact(output).splitlines()[-_SHOWN_LINES:])
    failure = kind(f"`{_shown(command)}` {how}{':' if tail else ''}{tail}")
    failure.output = redact(output)
    return failure


@contextmanager
def start(
    command: Command, orphaned: int = signal.SIGKILL, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Start a program with Popen's `options`, and kill it on the way out if it is still running.

    With `start_new_session`, its own children are killed too. If the calling thread dies, the program gets
    the signal `orphaned`.
    """
    say_verbose(f"$ {_shown(command)}")
    die_with_parent = partial(signal_on_parent_death, orphaned, os.getpid())

    try:
        process = subprocess.Popen(command, preexec_fn=die_with_parent, **options)
    except OSError as error:
        raise _failed(command, f"could not start: {error.strerror}", "") from None
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    (os.killpg if options.get("start_new_session") else os.kill)(process.pid, signal.SIGKILL)


def run(
    command: Command, *, input: str = "", timeout: float | None = None, check: bool = True, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, and capture its output unless Popen's `options` send that elsewhere.

    ProgramFailed shows the command and the end of its output. Without `check`, any exit code is returned.
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(command, encoding="utf-8", errors="surrogateescape", **pipes | options) as process:
        try:
            stdout, stderr = (text or "" for text in process.communicate(input or None, timeout))
        except subprocess.TimeoutExpired:
            raise _failed(command, f"took over {timeout} s", "", ProgramTimedOut) from None
    say_verbose(redact(stderr.rstrip()))
    if check and process.returncode:
        raise _failed(command, f"exited with {process.returncode}", (stdout + stderr).strip())
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _path(text: str) -> PosixPath:
    return PosixPath(text)


# PosixPath's module differs between Python versions, and the bundle's Python may not be this one.
copyreg.pickle(PosixPath, lambda path: (_path, (str(path),)))


@contextmanager
def in_child(
    work: Callable[[], T], python: Path | None = None, env: Mapping[str, str] | None = None, **options: Any
) -> Iterator[Callable[[], T]]:
    """Start `work` in a new interpreter, and yield a function that waits for its result or its Failure.

    `work` and its result must be picklable. `python` is another environment's interpreter, with its own
    packages. Leaving the block ends the child at once, which could not be done to a thread.
    """
    path = [str(Path(__file__).parents[3]), *([] if python else sys.path)]
    command = [python or sys.executable, "-I" if python else "-IS", "-B", "-c", _CHILD, *path]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    # In its own session the child does not get Ctrl-C, so only this process reports the interrupt.
    with start(command, env=env, start_new_session=True, **pipes | options) as child:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(pickle.dumps(work))

        def result() -> T:
            assert child.stdout
            answer = child.stdout.read()
            if child.wait():
                raise Failure(f"a child process ended with status {child.returncode}", "Run it again.")
            value: T | Failure = pickle.loads(answer)
            if isinstance(value, Failure):
                raise value
            return value

        yield result


def answer_parent() -> None:
    """Do the child's side of `in_child`. Whatever the work prints goes to standard error."""
    with os.fdopen(os.dup(1), "wb") as parent:
        os.dup2(2, 1)
        try:
            answer = pickle.load(sys.stdin.buffer)()
        except (Failure, OSError) as error:
            answer = as_failure(error)
        pickle.dump(answer, parent)
    os._exit(0)  # Libraries may have left threads running, and tearing torch down takes seconds.
