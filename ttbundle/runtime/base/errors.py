"""The failures that users see, and the one place where they become messages and exit codes."""

import errno
import os
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from ttbundle.runtime.base.console import say


class Failure(Exception):
    """Something went wrong that the user can fix: `message` is the cause, `hint` the next step."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "", exit_code: int | None = None) -> None:
        super().__init__(message, hint)
        self.exit_code = exit_code or self.exit_code
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class BadUsage(Failure):
    """The command line or the spec is wrong."""

    exit_code = 2


class NoDevices(Failure):
    """There are no usable chips."""

    exit_code = 3


class NeedsNetwork(Failure):
    """A source is out of reach."""

    exit_code = 8


class Damaged(Failure):
    """One of our stored files cannot be read. A file of a newer format is not damaged."""


_OS_HINTS = {
    errno.ENOSPC: "The disk is full. Free some space, for example with `ttbundle cache prune`, and retry.",
    errno.EDQUOT: "Your disk quota is used up. Free some space and retry.",
    errno.EACCES: "Check the permissions of that path.",
    errno.EROFS: "Use a folder that you can write to. TTBUNDLE_STATE_DIR moves what serving writes.",
}


def shell_code(code: int) -> int:
    """Return a child's exit code as a shell reports it: 128 + N if signal N killed the child."""
    return 128 - code if code < 0 else code


def chown_hint(blocked: str | Path) -> str:
    """Return a chown hint if `blocked` is another user's (usually root's) in this user's folder, or ""."""
    path, user = Path(blocked).absolute(), os.geteuid()
    owners = [(each, each.stat().st_uid) for each in (path, *path.parents) if os.access(each, os.F_OK)]
    first_own = next((index for index, (_, owner) in enumerate(owners) if owner == user), 0)
    if not first_own:
        return ""
    theirs, owner = owners[first_own - 1]
    return (
        f"{theirs} belongs to {f'user {owner}' if owner else 'root'}, perhaps from an earlier run. "
        f"To take it back: sudo chown -R {user}:{os.getegid()} {shlex.quote(str(theirs))}"
    )


def as_failure(error: Failure | OSError) -> Failure:
    """Return the error as users see it."""
    if isinstance(error, Failure):
        return error
    place = f"{error.filename}: " if error.filename else ""
    hint = chown_hint(os.fsdecode(error.filename)) if place and isinstance(error, PermissionError) else ""
    return Failure(f"{place}{error.strerror or error}", hint or _OS_HINTS.get(error.errno or 0, ""))


def after_closed_pipe() -> int:
    """Silence standard output once its reader has gone, as with `| head`, and return the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
    return 128 + signal.SIGPIPE


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command's body, and report its failure without a traceback."""
    try:
        code = command() or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return after_closed_pipe()
    except (Failure, OSError) as error:
        failure = as_failure(error)
        say(f"error: {failure}")
        return failure.exit_code
    return code
