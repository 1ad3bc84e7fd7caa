"""`serve --reload`: rebuilding and restarting a server whenever its sources are edited."""

import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import Popen

from ttbundle.recipe.build import build
from ttbundle.runtime import control
from ttbundle.runtime.base import programs
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure, shell_code
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.bundle.code import code_in, is_litter
from ttbundle.runtime.engine import ADAPTER_SOURCE
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise import protocol
from ttbundle.runtime.supervise.origin import origin_of
from ttbundle.runtime.supervise.snapshot import version_in
from ttbundle.runtime.supervise.status import FAILED, Status
from ttbundle.spec.load import LoadedSpec, load_spec

_POLL_SECONDS = 0.05


def serve_with_reload(folder: Path, args: Sequence[str], environ: Mapping[str, str]) -> int:
    """Serve a bundle that was built here, rebuild and restart it at each edit, and return the exit code."""
    if not (origin := origin_of(open_store(environ), folder)):
        raise BadUsage(f"{folder} was not built here from a spec that --reload could watch", "Name its spec.")
    return _Reloader(folder.resolve(), load_spec(str(origin.spec)), environ).run(args)


def _stamps(loaded: LoadedSpec) -> object:
    """Return a value that changes when the spec, its adapter or a source folder of its wheels does."""
    spec, files = loaded.spec, [*loaded.lineage]
    try:
        if spec.adapter and spec.adapter.code:
            files += code_in(Path(spec.adapter.code)).values()
        for source in (Path(each) for each in spec.packages.wheels.values() if each.startswith("/")):
            found = walk(source, "", lambda _, entry: is_litter(entry.name)) if source.is_dir() else ()
            files += [source, *(Path(entry) for _, entry in found if not is_litter(entry.name))]
        return {file: file.stat().st_ctime_ns for file in files if file.is_file()}
    except (Failure, OSError) as error:  # The build will say what is wrong.
        return str(error), [file.stat().st_ctime_ns for file in loaded.lineage if file.exists()]


class _Reloader:
    def __init__(self, root: Path, loaded: LoadedSpec, environ: Mapping[str, str]) -> None:
        self._root, self._loaded, self._environ = root, loaded, environ
        self._seen, self._version = _stamps(loaded), version_in(root)
        self._server: Popen[bytes] | None = None
        self._stopped_by = 0

    def run(self, args: Sequence[str]) -> int:
        protocol.on_stop(self._pass_on)
        say(f"Watching {self._loaded.lineage[0]} and its code.")
        while True:
            adapter = self._loaded.spec.adapter
            env = control.with_own_python(self._environ) | {ADAPTER_SOURCE: (adapter and adapter.code) or ""}
            # In its own session the server gets no Ctrl-C from the terminal, only the one that we forward.
            command = ["bash", str(self._root / "run.sh"), *args]
            with programs.start(command, env=env, start_new_session=True) as self._server:
                again = self._follow(self._server)
                if self._server.poll() is None and (again or self._stopped_by):
                    self._server.terminate()
                code = shell_code(self._server.wait())
            if self._stopped_by and code == 128 + signal.SIGTERM:
                return 128 + self._stopped_by  # The server may see our SIGTERM before the user's signal.
            if self._stopped_by or not again:
                return code

    def _pass_on(self, number: int) -> None:
        self._stopped_by = self._stopped_by or number
        if self._server:
            self._server.send_signal(number)

    def _follow(self, server: Popen[bytes]) -> bool:
        """Restart the server at each edit. Return True if an edit needs it started afresh."""
        waiting = False
        while not self._stopped_by:
            if server.poll() is not None and not waiting:
                if not (status := self._status(server)) or status.state != FAILED:
                    return False  # It was stopped, or no edit could make it start.
                waiting = True
                say("Waiting for an edit.")
            if self._edited() and self._rebuild() and not self._stopped_by:
                if not (status := self._status(server)) or status.state not in control.RESTARTABLE:
                    return True
                try:
                    control.restart(open_bundle(self._root, self._environ), status.port)
                except Failure as failure:
                    say(f"Not reloaded: {failure.message}")
        return False

    def _status(self, server: Popen[bytes]) -> Status | None:
        found = control.servers(open_bundle(self._root, self._environ))
        return next((each for each in found if each.pid == server.pid), None)

    def _edited(self) -> bool:
        """Poll once, and return whether any file has changed. After a change, wait until the edits stop."""
        before = self._seen
        while True:
            began = time.monotonic()
            stamps = _stamps(self._loaded)
            # Sleep ten times as long as the scan took, so that polling a large tree uses little CPU.
            time.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - began)))
            if stamps == self._seen or self._stopped_by:
                return stamps != before
            self._seen = stamps

    def _rebuild(self) -> bool:
        say("Reloading.")
        try:
            self._loaded = load_spec(str(self._loaded.lineage[0]))
            self._seen = _stamps(self._loaded)
            build(self._loaded, self._root, open_store(self._environ))
            # Compare versions, not what this build wrote: another command may have built the edit already.
            before, self._version = self._version, version_in(self._root)
        except (Failure, OSError) as error:
            say(f"Not reloaded: {as_failure(error)}")
            return False
        if self._version == before:
            say("The bundle is the same as before.")
        return self._version != before
