"""A process that starts a server, and stops it when its standard input closes.

The kernel closes that pipe however `smoke` ends, even by SIGKILL or halfway through the start. So no server
is left holding chips.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.errors import Failure, exit_code_of
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.supervise.status import Status, read_status


@contextmanager
def owned_server(bundle: Bundle, args: Sequence[str], environ: Mapping[str, str]) -> Iterator[Status]:
    owner = subprocess.Popen(
        [sys.executable, "-m", __name__, Path.cwd(), bundle.root, *args],
        # `-m` imports from the directory that it starts in, so it starts where this very package is.
        cwd=Path(__file__).parents[2],
        env=environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert owner.stdout
    try:
        if started := owner.stdout.readline():
            yield Status(**json.loads(started))
    finally:
        said = owner.communicate()[1].decode(errors="replace")
    if owner.returncode:
        failure = Failure(said.strip().removeprefix("error: ") or "the server could not be stopped")
        failure.exit_code = max(owner.returncode, 1)
        raise failure


def _own(directory: str, root: str, *args: str) -> None:
    os.chdir(directory)
    bundle = open_bundle(Path(root), os.environ)
    status = control.start(bundle, args, os.environ)
    with suppress(BrokenPipeError):
        print(json.dumps(status._asdict()), flush=True)
    sys.stdin.read()
    now = read_status(bundle.state, status.port)
    # Someone may have stopped it, and started their own on its port.
    if now and now.started_at == status.started_at:
        control.stop(bundle, status.port)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _own(*sys.argv[1:])))
