"""An install that meets a bad download, Ctrl-C, a prune, a rebuild, or a host with little to offer."""

import errno
import fcntl
import json
import os
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from support.bundles import run, succeeds, ttbundle
from support.faults import can_mount, left_running, on_small_disk, started
from support.mirror import SITE, make_wheel, tiny_spec
from support.small import put, saved_in, write_recipe

from ttbundle.recipe import writer
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.bundle.recipe_files import CHANGES, PENDING, changing, finish_update
from ttbundle.verify.check import check

CONDA, WHEEL, FAR = "libgcc-1-0.tar.bz2", "tool-1.0-py3", "far-1.0-py3-none-any.whl"
SPEC = {"target": 'kind = "tenstorrent"\nmesh = "P150"', "rest": '[packages.wheels]\nfar = "hf://org/far"'}


@pytest.fixture(scope="module")
def recipe(shared_mirror, hub, tmp_path_factory):
    """It has a package from each kind of source."""
    home = tmp_path_factory.mktemp("recipe")
    hub.add("org/far", {FAR: make_wheel(home, "far", "1.0").read_bytes()})
    env, spec = shared_mirror.env(home / "store", **hub.env(home / "hf")), tiny_spec(home / "spec", **SPEC)
    succeeds(ttbundle("lock", spec, env=env))
    succeeds(ttbundle("build", spec, "-o", home / "bundle", env=env))
    return home


@pytest.fixture
def at(recipe, shared_mirror, hub, tmp_path):
    bundle = shutil.copytree(recipe / "bundle", tmp_path / "bundle")
    env = shared_mirror.env(tmp_path / "store", **hub.env(tmp_path / "hf"))
    yield SimpleNamespace(
        bundle=bundle, env=env, mirror=shared_mirror, install=["bash", bundle / "install.sh"]
    )
    shared_mirror.faults.clear()
    hub.faults.clear()
    assert not left_running(tmp_path)


def is_whole(at):
    return open_bundle(at.bundle, {}).installed and not check(at.bundle, at.env).problems


def cut(data):
    return data[: len(data) // 2]


def corrupt(data):
    return cut(data) + bytes(byte ^ 1 for byte in data[len(data) // 2 :])


@contextmanager
def stalling(mirror, *files):
    """These downloads hang until the block ends. It gives what is set once one has begun."""
    begun, over = threading.Event(), threading.Event()

    def stall(data):
        begun.set()
        over.wait()
        return data

    mirror.faults |= dict.fromkeys(files, stall)
    try:
        yield begun
    finally:
        over.set()


def wait_for(process, words):
    assert any(words in line for line in process.stderr)


@pytest.mark.parametrize("fault", [cut, corrupt])
@pytest.mark.parametrize("file", [CONDA, WHEEL, FAR])
def test_a_bad_download_is_named_without_waiting_for_the_others(at, hub, file, fault):
    at.mirror.faults[file] = fault
    hub.faults[file] = [fault.__name__] * 99
    with stalling(at.mirror, "libzlib"), started(at.install, at.env) as process:
        said = process.communicate(timeout=120)[1]
    assert process.returncode in (1, 8)
    assert file.partition("-")[0] in said.partition("error: ")[2]
    assert "Traceback" not in said
    assert not [path for path in at.bundle.glob("*venv*") if path.is_dir()]


def test_a_download_that_drops_once_costs_nothing(at, hub):
    for file in (CONDA, WHEEL):
        at.mirror.faults[file] = lambda data, file=file: at.mirror.faults.pop(file) and cut(data)
    hub.faults[FAR] = ["cut", "corrupt"]
    succeeds(run(*at.install, env=at.env | {"UV_HTTP_RETRIES": "1"}))
    assert not at.mirror.faults
    assert is_whole(at)


@pytest.mark.parametrize("for_good", [False, True])
def test_a_conda_mirror_that_stalls_is_tried_again_and_then_named(at, for_good):
    rules = at.bundle / ".ttbundle/ttbundle/runtime/base/download.py"
    put(rules, f"{rules.read_text()}\nSTALL_SECONDS, PAUSES = 2, (0, 0)\n")
    with stalling(at.mirror, CONDA) as begun, started(at.install, at.env) as process:
        assert begun.wait(120)
        if not for_good:
            del at.mirror.faults[CONDA]
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, f"{CONDA}: the transfer stalled" in said) == (
        (8, True) if for_good else (0, False)
    )


def test_ctrl_c_ends_stalled_downloads_quietly(at):
    with stalling(at.mirror, CONDA, WHEEL) as begun, started(at.install, at.env) as process:
        assert begun.wait(120)
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=20)[1]
    assert (process.returncode, said.splitlines()[-1]) == (130, "interrupted")
    assert "Traceback" not in said
    assert not [*at.bundle.glob("*venv.new"), *at.bundle.parent.glob("store/tmp/*")]


def test_ctrl_c_ends_the_tasks_that_workers_are_running():
    code = """if True:
        import os, sys, time
        from ttbundle.runtime.base.workers import workers
        from ttbundle.runtime.base.errors import exit_code_of
        def slow():
            os.write(2, b"busy\\n")
            for _ in range(6000):
                time.sleep(0.1)
        def work():
            with workers() as pool:
                tasks = [pool.submit(slow) for _ in range(99)]
                while not tasks[0].done():  # Python can miss a signal in an endless wait.
                    time.sleep(0.2)
        sys.exit(exit_code_of(work))
    """
    with started([sys.executable, "-c", code], None) as process:
        wait_for(process, "busy")
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=20)[1]
    assert (process.returncode, said.replace("busy\n", "")) == (130, "interrupted\n")


def test_a_prune_waits_for_an_install_and_a_rebuild_meanwhile_is_installed_too(at, recipe, tmp_path):
    prune = [sys.executable, "-m", "ttbundle", "cache", "prune", "--all"]
    wheel = make_wheel(tmp_path, "mine", "1.0")
    stall = stalling(at.mirror, CONDA)
    begun = stall.__enter__()
    with started(at.install, at.env) as install:
        assert begun.wait(120)
        succeeds(ttbundle("build", recipe / "spec/tiny.toml", "-o", at.bundle, "--wheel", wheel, env=at.env))
        with started(prune, at.env) as pruning:
            wait_for(pruning, "Waiting for installs to end")
            stall.__exit__(None, None, None)
            assert (install.wait(120), pruning.wait(120)) == (0, 0), install.stderr.read()
    assert not list(tmp_path.glob("store/packages/*"))
    assert (at.bundle / f"venv/{SITE}/mine.py").exists()
    assert is_whole(at)


def test_pinning_never_overwrites_the_lock_of_a_rebuild(at, recipe, tmp_path):
    spec, pinned = tiny_spec(tmp_path / "spec", **SPEC), (at.bundle / "bundle.lock").read_bytes()
    succeeds(ttbundle("build", spec, "-o", at.bundle, "--upgrade", env=at.env | {"HF_HUB_OFFLINE": "1"}))
    assert open_bundle(at.bundle, {}).lock.unpinned
    building = changing(at.bundle)
    building.__enter__()
    with started(at.install, at.env) as install:
        wait_for(install, "Waiting for another process")
        rebuilt = recipe / "bundle"
        writer.update({name: rebuilt / name for name in writer.read_recipe_files(rebuilt)}, at.bundle)
        building.__exit__(None, None, None)
        assert install.wait(120) == 0, install.stderr.read()
    assert (at.bundle / "bundle.lock").read_bytes() == pinned
    assert is_whole(at)


def test_what_a_power_cut_empties_is_made_again_and_edits_are_kept(at, tmp_path):
    succeeds(run(*at.install, env=at.env))
    put(at.bundle / f"venv/{SITE}/tool/part1.py")
    entry, other, *_ = tmp_path.glob("store/packages/*")
    shutil.rmtree(entry)
    shutil.rmtree(other / "files")
    for path in (
        entry,
        *at.bundle.glob("venv/.ttbundle/*"),
        *tmp_path.glob("store/[pb]*/*/**/tool/**/*.py*"),
    ):
        path.write_bytes(b"")
    succeeds(run(*at.install, env=at.env))
    assert saved_in(at.bundle) == {f"venv/{SITE}/tool/part1.py": b"mine"}
    assert is_whole(at)


def test_a_full_disk_never_leaves_half_a_file_of_bytecode(tmp_path):
    if not can_mount(tmp_path):
        pytest.skip("this user cannot mount in a namespace of its own")
    source = put(tmp_path / "disk/big.py", f"TEXT = {'x' * 20_000!r}")
    code = "import sys, ttbundle.runtime.packages.bytecode as b; "
    code += "b.compile_bytecode(*sys.argv[1:], ['big.py'])"
    command = [sys.executable, "-B", "-c", code, sys.executable, source.parent]
    assert "No space left" in on_small_disk(source.parent, 4096, command, None).stderr
    assert not list(tmp_path.rglob("*.pyc"))


def test_damaged_tools_are_never_run(at, tmp_path):
    for tools in tmp_path.glob("store/tools/conda-*"):
        tools.unlink()
        put(tools / "files/rattler/__init__.py", "raise SystemExit('it ran')")
        put(
            tools / "tree.json",
            '{"format": 1, "files": {"rattler/__init__.py": ["0", 26, false]}, "links": {}}',
        )
    said = run(*at.install, env=at.env).stderr
    assert "py-rattler was not found" in said  # It asked the mirror, which has none.


def test_an_edit_made_after_a_killed_rebuild_is_saved(tmp_path, monkeypatch):
    write_recipe({".ttbundle/plan.json": b"", "run.sh": b"old"}, tmp_path)
    with monkeypatch.context() as killed:
        killed.setattr(writer, "apply_pending", lambda _: [])
        write_recipe({".ttbundle/plan.json": b"", "run.sh": b"new"}, tmp_path)
    put(tmp_path / "run.sh")
    with changing(tmp_path):
        assert (tmp_path / "run.sh").read_text() == "new"
    assert saved_in(tmp_path) == {"run.sh": b"mine"}


@pytest.mark.parametrize("name", ["../mine", "link/mine", "{}/mine"])
@pytest.mark.parametrize("action", ["replace", "remove"])
def test_an_unfinished_update_never_reaches_outside_its_bundle(tmp_path, action, name):
    mine, bundle = put(tmp_path / "mine"), tmp_path / "bundle"
    changes = {"replace": [], "remove": [], "found": {}, action: [name.format(tmp_path)]}
    put(bundle / PENDING / CHANGES, json.dumps(changes))
    put(bundle / PENDING / "0", "theirs")
    (bundle / "link").symlink_to(tmp_path)
    with pytest.raises(Failure, match="lies outside it"):
        finish_update(bundle)
    assert mine.read_text() == "mine"


def test_a_disk_that_cannot_lock_a_folder_is_still_usable(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.EBADF, "as NFS may answer")

    monkeypatch.setattr(fcntl, "flock", flock)
    with not_in_use(tmp_path):
        assert write_recipe({".ttbundle/plan.json": b"{}"}, tmp_path).written


def test_a_read_only_bundle_or_store_is_named_with_the_way_out(at, tmp_path):
    if not can_mount(tmp_path):
        pytest.skip("this user cannot mount in a namespace of its own")

    def install(read_only, *args):
        script = 'mount -o bind,ro "$0" "$0" && exec "$@"'
        return run("unshare", "-rm", "sh", "-c", script, read_only, *at.install, *args, env=at.env)

    assert "Set TTBUNDLE_CACHE_DIR" in install(tmp_path / "store").stderr
    assert f"{at.bundle}/install.sh FOLDER" in install(at.bundle).stderr
    succeeds(install(at.bundle, tmp_path / "elsewhere"))
    assert open_bundle(at.bundle, {"VENV": str(tmp_path / "elsewhere")}).installed
