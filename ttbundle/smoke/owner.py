"""A process that starts a server, and stops it when its standard input closes.

The kernel closes that pipe however `smoke` ends, even by SIGKILL or halfway through the start. So no server
is left with the chips.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import IO

from ttbundle.runtime import control
from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import Failure, as_failure
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.supervise.status import Status, read_status


@contextmanager
def owned_server(bundle: Bundle, args: Sequence[str], environ: Mapping[str, str]) -> Iterator[Status]:
    """Start a server that lives no longer than this block, or than this process."""
    with programs.start(
        [sys.executable, "-m", __name__, Path.cwd(), bundle.root, *args],
        # `-m` imports from the directory that it starts in, so it starts where this very package is.
        cwd=Path(__file__).parents[2],
        env=environ,
        stdin=PIPE,
        stdout=PIPE,
        start_new_session=True,
    ) as owner:
        assert owner.stdin and owner.stdout
        try:
            yield _answer(owner.stdout)
        finally:
            owner.stdin.close()
            owner.wait()
            last = owner.stdout.read()
        if isinstance(stopped := pickle.loads(last) if last else None, Failure):
            raise stopped


def _answer(pipe: IO[bytes]) -> Status:
    try:
        answer: Status | Failure = pickle.load(pipe)
    except EOFError:
        raise Failure("the process that starts the server has ended early", "Run it again.") from None
    if isinstance(answer, Failure):
        raise answer
    return answer


def _reply(answer: Status | Failure) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), pickle.dumps(answer))


def _own(directory: str, root: str, *args: str) -> None:
    os.chdir(directory)
    bundle = open_bundle(Path(root), os.environ)
    status = control.start(bundle, args, os.environ)
    _reply(status)
    sys.stdin.read()
    now = read_status(bundle.state, status.port)
    # Someone may have stopped it, and started their own on its port.
    if now and now.started_at == status.started_at:
        control.stop(bundle, status.port)


# A started program dies with its parent, and its fork does not.
if __name__ == "__main__" and os.fork() == 0:
    try:
        _own(*sys.argv[1:])
    except (Failure, OSError) as error:
        _reply(as_failure(error))
