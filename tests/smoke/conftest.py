import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import scripted as scripted_module
from support.bundles import clean_env, mark_installed, ttbundle
from support.stand_in import stand_in_bundle

from ttbundle.cli.author import smoke as command
from ttbundle.runtime import control
from ttbundle.runtime.bundle import PLAN, open_bundle
from ttbundle.runtime.supervise.status import all_statuses
from ttbundle.smoke import watch


class Site:
    """A bundle of one test's own, whose vLLM is the scripted server."""

    def __init__(self, template, folder, runtime):
        self.bundle, self.results = folder, folder / ".run/smoke"
        shutil.copytree(template, folder, symlinks=True)
        mark_installed(folder)
        self.env = clean_env(TTBUNDLE_RUNTIME_DIR=runtime)
        self.script()

    def script(self, **settings):
        stand_in = Path(scripted_module.__file__).with_name("stand_in_vllm.py").read_text()
        swap = f"import scripted\n_handler = lambda *_: scripted.handler(scripted.Script(**{settings!r}))\n"
        (self.bundle / "vllm.py").write_text(stand_in + swap)
        shutil.copy(scripted_module.__file__, self.bundle)

    def entries(self, *entries):
        plan = json.loads((self.bundle / PLAN).read_text())
        (self.bundle / PLAN).write_text(json.dumps(plan | {"smoke": entries}))

    def smoke(self, *args, **env):
        """In this process, which spares the imports. Returns the exit code."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(watch, "_LINGER_SECONDS", 0)
            patch.setattr(os, "environ", self.env | env)
            return command.main([str(self.bundle), *map(str, args)], standalone_mode=False)

    def ttbundle(self, verb, *args, **env):
        return ttbundle(verb, self.bundle, *args, env=self.env | env)

    def spawn(self, *args, **env):
        return subprocess.Popen(
            [sys.executable, "-m", "ttbundle", "smoke", self.bundle, *map(str, args)],
            env=self.env | env,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            # A shell starts background jobs with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def run(self):
        return json.loads((self.results / "run.json").read_text())

    @property
    def found(self):
        return {result["name"]: result for result in self.run["results"]}

    @property
    def states(self):
        return {name: result["state"] for name, result in self.found.items()}

    @property
    def markers(self):
        return [name for name in ("PASSED", "FAILED") if (self.results / name).exists()]

    @property
    def servers(self):
        return all_statuses(self.bundle)

    def clear_up(self):
        for status in self.servers:
            control.stop(open_bundle(self.bundle, {}), status.port, force=True)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    bundle = stand_in_bundle(tmp_path_factory.mktemp("template"))
    # As an install does. Or else each start would compile the launcher again.
    compileall.compile_dir(bundle / ".ttbundle", quiet=1)
    return bundle


@pytest.fixture
def runtime():
    """Short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def site(template, tmp_path, runtime):
    made = Site(template, tmp_path / "a bundle", runtime)
    yield made
    made.clear_up()


@pytest.fixture
def other(template, tmp_path, runtime):
    made = Site(template, tmp_path / "other", runtime)
    yield made
    made.clear_up()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(scripted_module.scripted(**settings))
