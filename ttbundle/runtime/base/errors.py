"""The failures that users see, and the one place where they become messages and exit codes."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable


class Failure(Exception):
    """Something went wrong that the user can mend: `message` is the cause, `hint` the next step."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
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


_OS_HINTS = {
    errno.ENOSPC: "The disk is full. Free some space, for example with `ttbundle cache prune`, and retry.",
    errno.EDQUOT: "Your disk quota is used up. Free some space and retry.",
    errno.EACCES: "Check the permissions of that path.",
    errno.EROFS: "Use a folder that you can write to. TTBUNDLE_STATE_DIR moves what serving writes.",
}


def from_os_error(error: OSError) -> Failure:
    place = f"{error.filename}: " if error.filename else ""
    return Failure(f"{place}{error.strerror or error}", _OS_HINTS.get(error.errno or 0, ""))


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command's body, and report its failure without a traceback."""
    try:
        code = command() or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as with `| head`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Failure, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        print(f"error: {failure}", file=sys.stderr)
        return failure.exit_code
    return code
