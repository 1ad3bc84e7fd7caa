import http.client
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support.bundles import clean_env, free_port
from support.stand_in import about, eventually, run_sh, stand_in_bundle

from ttbundle.runtime import control
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.supervise.status import all_statuses, read_status


class Host:
    """One test's state and runtime folders, and the servers that it starts."""

    def __init__(self, bundle, folder, runtime):
        self.bundle, self.folder, self.state = bundle, folder, folder / "state"
        self.private = Path(runtime) / f"ttbundle-{os.getuid()}"
        self.env = {"TTBUNDLE_STATE_DIR": str(self.state), "TTBUNDLE_RUNTIME_DIR": runtime}
        self.port = free_port()
        self.processes = []

    def run(self, *args, cwd=None, **env):
        return run_sh(self.bundle, *args, cwd=cwd, **self.env | env)

    def spawn(self, *args, prefix=(), **env):
        with (self.folder / "output").open("w") as output:
            command = [*prefix, self.bundle / "run.sh", "--port", str(self.port), *args]
            self.processes.append(
                subprocess.Popen(
                    command,
                    env=clean_env(**self.env | env),
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            )
        return self.processes[-1]

    def serve(self, *args, **more):
        process = self.spawn(*args, **more)
        self.reach("ready")
        return process, about(self.port)

    def ask(self, path="/v1/completions", timeout=30, **body):
        """The status of a request, which is a POST unless it is for /health."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        with closing(connection):
            connection.request(
                "GET" if path == "/health" else "POST", path, None if path == "/health" else json.dumps(body)
            )
            return connection.getresponse().status

    def status(self):
        return read_status(self.state, self.port)

    def reach(self, state):
        def look():
            status = self.status()
            assert not status or status.running or status.state == state, self.output
            return status if status and status.state == state else None

        return eventually(look)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def clear_up(self):
        for status in all_statuses(self.state):
            if status.running:
                control.stop(open_bundle(Path(status.bundle), self.env), status.port, force=True)
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return stand_in_bundle(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def make_host():
    hosts = []
    runtime = tempfile.mkdtemp(dir="/tmp")

    def make(bundle, folder):
        hosts.append(Host(bundle, folder, f"{runtime}/{len(hosts)}"))
        return hosts[-1]

    yield make
    shutil.rmtree(runtime)


@pytest.fixture
def host(make_host, tiny, tmp_path):
    made = make_host(tiny, tmp_path)
    yield made
    made.clear_up()
