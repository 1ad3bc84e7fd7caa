import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from support.bundles import REPO, run, succeeds, ttbundle
from support.hub import LocalHub
from support.mirror import Mirror
from support.scene import Scene

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Under `nohup ... &` these are ignored, which children would inherit. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def _given(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"{what} is on no package index: build it from its source, and name it in {variable}")
    return Path(os.environ[variable]).resolve(strict=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `-n`, one worker takes all the stack tests, so that each real bundle is installed once."""
    for item in items:
        if item.get_closest_marker("stack"):
            item.add_marker(pytest.mark.xdist_group("stack"))


@pytest.fixture(scope="session")
def plugin_wheel():
    return _given("TTBUNDLE_TEST_PLUGIN_WHEEL", "the wheel of tenstorrent/vllm-tt-plugin")


@pytest.fixture(scope="session")
def tt_model():
    return _given("TTBUNDLE_TEST_TT_MODEL", "the tt-model command")


def _installed(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name) / name
    succeeds(ttbundle("build", name, "-o", folder, "--install"))
    succeeds(run(folder / "prepare_model_dir.py"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cpu_bundle(tmp_path_factory):
    """smollm2, installed, with its weights."""
    yield from _installed("smollm2", tmp_path_factory)


@pytest.fixture(scope="session")
def tt_bundle(tmp_path_factory):
    """smollm2-tt with its weights and the real ttnn, but no plugin."""
    yield from _installed("smollm2-tt", tmp_path_factory)


@pytest.fixture(scope="session")
def installer_tools():
    """The tools that install.sh fetches, in the usual store, for `Mirror.env` to lend."""
    code = """if True:
        import os, sys
        sys.path.insert(0, sys.argv[1])
        from ttbundle.runtime.packages import store, tools
        for group in ("uv", "conda", "pinning"):
            tools.require(store.open_store(os.environ), group)
    """
    succeeds(run(sys.executable, "-I", "-S", "-B", "-c", code, REPO))


@pytest.fixture
def mirror(installer_tools, tmp_path):
    with Mirror(tmp_path / "mirror") as mirror:
        yield mirror


@pytest.fixture
def scene(tmp_path):
    # The runtime folder contains sockets, so its path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime, LocalHub() as hub:
        scene = Scene(tmp_path, runtime, hub)
        yield scene
        scene.stop_all()
