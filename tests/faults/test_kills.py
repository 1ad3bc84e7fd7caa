"""Each command that writes is killed, and run out of disk, at seeded moments.

TTBUNDLE_TEST_KILLS and TTBUNDLE_TEST_FULL_DISKS set how many times in all. `pytest -s` prints the outcomes.
"""

import json
import math
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import closing
from itertools import islice, pairwise
from types import SimpleNamespace

import pytest
from support.bundles import run, succeeds, ttbundle
from support.faults import can_mount, left_running, on_small_disk, started, writes
from support.hub import tiny_model
from support.mirror import SITE, make_wheel, tiny_spec
from support.small import flip, put, small_bundle, snapshot
from support.stand_in import about, eventually

from ttbundle.runtime.base.processes import descendants, send
from ttbundle.runtime.bundle.recipe_files import finish_update
from ttbundle.runtime.supervise.status import read_status
from ttbundle.ship.archive.pack import pack
from ttbundle.verify.check import check

TTBUNDLE = (sys.executable, "-m", "ttbundle")
# What differs between two good runs, or is no part of a bundle's state.
VARYING = ("__pycache__", ".saved", ".hf", "contents.json", "proved", ".venv.lock")


# Each scene lays out the old state in `at.work`, and returns the command that makes the new one.


def edit(at, *names):
    for name in names:
        at.edits.append(f"# My own {name}\n".encode())
        (at.bundle / name).unlink(missing_ok=True)
        put(at.bundle / name, at.edits[-1].decode())


def tiny(at, *args, **spec):
    return [*TTBUNDLE, "build", tiny_spec(at.home / "spec", **spec), "-o", at.bundle, *args]


def small(at, version, folder=None):
    """Installed, and with its weights on the Hub."""
    commit = at.hub.add("org/tiny", tiny_model(version, length=1 << 18), commit=str(version) * 40)
    spec = f'name = "tiny"\n[weights]\nrepo = "org/tiny"\nrevision = "{commit}"\n[target]\nkind = "cpu"\n'
    return small_bundle(folder or at.bundle, spec, at.work / "store", demo=f"VERSION = {version}\n")


def prepared(at, version, folder=None):
    folder = small(at, version, folder)
    succeeds(run(folder / "prepare_model_dir.py", env=at.env))
    return folder


def first_build(at):
    succeeds(ttbundle("lock", tiny_spec(at.home / "spec"), env=at.env))
    return tiny(at)


def rebuild(at):
    succeeds(run(*tiny(at, "--wheel", make_wheel(at.home, "mine", "1.0")), env=at.env))
    edit(at, "run.sh", "bundle.toml", ".ttbundle/main.py")
    shard = at.home / "spec/model/model-00001-of-00002.safetensors"
    at.edits.append(shard.read_bytes())  # The bundle now has its only copy.
    flip(shard)
    return tiny(at, "--wheel", make_wheel(at.home, "mine", "2.0"), rest="[serve]\nmax_num_seqs = 3")


def first_install(at):
    """With an empty store, and a wheel on the Hub that it has to pin."""
    wheel = make_wheel(at.home, "far", "1.0")
    at.hub.add("org/wheels", {wheel.name: wheel.read_bytes()})
    command = tiny(at, rest='[packages.wheels]\nfar = "hf://org/wheels"')
    assert "npinned" in succeeds(run(*command, "--json", env=at.env | {"HF_HUB_OFFLINE": "1"})).stdout
    return ["bash", at.bundle / "install.sh"]


def reinstall(at):
    succeeds(run(*tiny(at, "--install"), env=at.env))
    edit(at, f"venv/{SITE}/tool/part1.py", f"venv/{SITE}/notes.txt")
    succeeds(run(*tiny(at, "--wheel", make_wheel(at.home, "mine", "1.0")), env=at.env))
    return ["bash", at.bundle / "install.sh"]


def weights(at):
    prepared(at, 1)
    edit(at, "model-dir/tokenizer.json")
    return [small(at, 2) / "prepare_model_dir.py"]


def first_unpack(at):
    archive = at.home / "tiny.tar.zst"
    pack(prepared(at, 2, at.home / "newer"), archive, at.env, weights=True, warm=False, keep_edits=False)
    return [*TTBUNDLE, "unpack", archive, "-o", at.bundle]


def unpack(at):
    prepared(at, 1)
    edit(at, "README.md", f"venv/{SITE}/other.py", "model-dir/tokenizer.json", "notes.txt")
    return first_unpack(at)


def pull(at):
    small(at, 1)
    edit(at, "run.sh", "README.md")
    succeeds(ttbundle("push", small(at, 2, at.home / "newer"), "me/tiny", env=at.env))
    return [*TTBUNDLE, "pull", "me/tiny", "-o", at.bundle]


def repair(at):
    prepared(at, 1)
    edit(at, "run.sh", f"venv/{SITE}/other.py", f"venv/{SITE}/mine.py", "model-dir/tokenizer.json")
    flip(at.bundle / "model-dir/model-00001-of-00002.safetensors")
    (at.bundle / f"venv/{SITE}/demo/__init__.py").unlink()
    return [*TTBUNDLE, "verify", at.bundle, "--repair"]


SCENES = (first_build, rebuild, first_install, reinstall, weights, first_unpack, unpack, pull, repair)


def times(variable, default):
    return range(math.ceil(int(os.environ.get(variable, 0)) / len(SCENES)) or default)


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    succeeds(run("cp", "-a", source, target))


def files(bundle):
    return {name: file for name, file in snapshot(bundle).items() if not {*name.split("/")} & {*VARYING}}


def parts(at):
    """The state as the next command finds it, in the parts that must each be whole."""
    found = {}
    if at.bundle.exists():
        copy(at.bundle, at.home / "look")
        finish_update(at.home / "look")  # As opening a bundle does. The next run gets no such help.
        for name, file in files(at.home / "look").items():
            top = name.partition("/")[0]
            if not top.endswith(".new") and not name.endswith(".tmp"):
                part = top if top in ("venv", "weights", "model-dir") else "recipe"
                in_one_step = at.scene in (first_build, rebuild, first_unpack, unpack)
                part = name if at.scene is repair else "all" if in_one_step else part
                found.setdefault(part, {})[name] = file
    return found


@pytest.fixture(scope="module", params=SCENES, ids=lambda scene: scene.__name__)
def at(request, hub, shared_mirror, tmp_path_factory):
    """A scene, rehearsed once with no fault."""
    home = tmp_path_factory.mktemp(request.param.__name__)
    at = SimpleNamespace(scene=request.param, hub=hub, home=home, work=home / "work", edits=[])
    at.bundle = at.work / "bundle"
    at.env = shared_mirror.env(at.work / "store", **hub.env(home / "hf", login=True))
    at.command = at.scene(at)
    copy(at.work, home / "before")
    at.old, began = parts(at), time.time_ns()
    moments = []
    for process in writes(at.work, at.command, at.env):
        moments.append(time.monotonic())
        assert not process.returncode, process.stderr.read()
    at.gaps = [later - earlier for earlier, later in pairwise(moments)]
    written = [path.lstat() for path in at.work.rglob("*") if path.is_file()]
    at.pages = sum(-(-each.st_size // 4096) for each in written if each.st_mtime_ns >= began)
    at.new, at.files, at.beside = parts(at), files(at.bundle), sorted(at.work.iterdir())
    at.problems = check(at.bundle, at.env).problems  # A pulled lock still has to be installed.
    assert at.old != at.new
    assert not at.problems or at.scene is pull
    yield at
    shutil.rmtree(home)


def lost_edits(at):
    return {*at.edits} - {file[0] for file in snapshot(at.bundle).values()}


def recovers(at):
    """Checks every promise, and says which state the fault left."""
    assert not left_running(at.work)
    now, states = parts(at), set()
    for part in {*at.old, *at.new, *now}:
        old, new = at.old.get(part), at.new.get(part)
        assert now.get(part) in (old, new), f"{part} is neither the old one nor the new"
        if old != new:
            states.add("old" if now.get(part) == old else "new")
    assert not lost_edits(at)

    succeeds(run(*at.command, env=at.env))
    assert files(at.bundle) == at.files
    assert sorted(at.work.iterdir()) == at.beside
    assert not lost_edits(at)
    assert check(at.bundle, at.env).problems == at.problems
    return " and ".join(sorted(states))


def test_a_kill_leaves_the_old_state_or_the_new_and_the_next_run_succeeds(at):
    outcomes = Counter()
    # Two for each command: build, install and unpack have two scenes.
    for seed in times("TTBUNDLE_TEST_KILLS", 2 if at.scene in (weights, pull, repair) else 1):
        chance = random.Random(f"{at.scene.__name__} {seed}")
        for limit in (len(at.gaps), len(at.gaps) // 2, 1):  # If it ends before the kill, aim earlier.
            copy(at.home / "before", at.work)
            number = chance.randrange(limit)
            with closing(writes(at.work, at.command, at.env)) as changes:
                *_, process = islice(changes, number + 1)
                time.sleep(at.gaps[number] * chance.random())
            if process.returncode == -signal.SIGKILL:
                outcomes[recovers(at)] += 1
                break
            outcomes["missed"] += 1
    print(f"\nkills of {at.scene.__name__}: {dict(outcomes)}")
    assert outcomes.keys() - {"missed"}


def test_a_full_disk_is_named_loses_nothing_and_the_next_run_succeeds(at):
    if not can_mount(at.work):
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
    outcomes = Counter()
    for seed in times("TTBUNDLE_TEST_FULL_DISKS", 1):
        copy(at.home / "before", at.work)
        pages = random.Random(f"{at.scene.__name__} {seed}").randrange(at.pages if seed else at.pages // 2)
        result = on_small_disk(at.work, pages * 4096, at.command, at.env)
        said = result.stdout + result.stderr
        assert "Traceback" not in said
        if result.returncode:
            assert result.returncode == 1, said
            assert "No space left" in said or "Free some space" in said, said
        outcomes[recovers(at) if result.returncode else "fitted"] += 1
    print(f"\nfull disks in {at.scene.__name__}: {dict(outcomes)}")
    assert outcomes.keys() - {"fitted"}


# A restart's work is done by the server, so these have scenes of their own.


@pytest.mark.parametrize("command", ["--restart", "--rollback"])
def test_a_killed_restart_leaves_one_version_serving_and_the_next_succeeds(scene, command):
    scene.cpu_bundle("a", more='[env]\nVERSION = "old"')
    port, _ = scene.serve("a")
    scene.edit("a.toml", "old", "new")
    scene.must("build", "a.toml")
    began = time.monotonic()
    succeeds(scene.run_sh("a", "--restart"))
    seconds, outer = time.monotonic() - began, read_status(scene / "a", port).pid
    for seed in times("TTBUNDLE_TEST_KILLS", 2):
        before = {*descendants(outer)}
        with started([scene / "a/run.sh", command], scene.env):
            incoming = eventually(lambda old=before: {*descendants(outer)} - old)
            # Once it has taken over, killing it is killing the server.
            time.sleep(seconds * random.Random(f"{command} {seed}").random() / 4)
            send(incoming, signal.SIGKILL)
        assert about(port)["env"]["VERSION"] in ("old", "new")
        assert json.loads(succeeds(scene.run_sh("a", command, "--json")).stdout)["pid"] == outer
    scene.must("stop", "a")
    assert not left_running(scene / "a")


_RESTART_ON_A_FULL_DISK = """
set -e; run=$1/run.sh; trap '"$run" --stop' EXIT
"$run" --detach --port 0
echo >> "$1/.ttbundle/plan.json"; "$run" --restart
cat /dev/zero > "$1/filler" || truncate -s "-$3" "$1/filler"
"$run" "$2" || echo refused
"$run" --status
rm "$1/filler"; "$run" "$2"
"""


@pytest.mark.parametrize("command", ["--restart", "--rollback"])
def test_a_restart_on_a_full_disk_leaves_the_old_version_serving_and_the_next_succeeds(scene, command):
    root = scene.cpu_bundle("a")
    if not can_mount(root):
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
    for seed in times("TTBUNDLE_TEST_FULL_DISKS", 1):
        pages = (
            random.Random(f"{command} {seed}").randrange(300 if command == "--restart" else 4) if seed else 0
        )
        script = ["sh", "-c", _RESTART_ON_A_FULL_DISK, "sh", root, command, pages * 4096]
        result = succeeds(on_small_disk(root, 16 << 20, script, scene.env))
        assert "Traceback" not in result.stderr
        assert seed or "refused" in result.stdout
        assert (
            "refused" not in result.stdout or "disk is full" in result.stderr or "Free some" in result.stderr
        )


def test_the_old_version_returns_though_the_new_one_has_filled_the_disk(scene):
    scene.cards("p150a")
    fill = "os.system('cat /dev/zero > filler') / 0 if 'FILL' in os.environ else 1"
    root = scene.tt_bundle(fill)
    if not can_mount(root):
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
    script = """
        set -e; run=$1/run.sh; trap '"$run" --stop' EXIT
        "$run" --detach --port 0
        sed -i 's/"STAND_IN_MODEL"/"FILL": "1", &/' "$1/.ttbundle/plan.json"
        "$run" --restart || "$run" --status
    """
    result = succeeds(on_small_disk(root, 32 << 20, ["sh", "-c", script, "sh", root], scene.env))
    assert "The old version is serving" in result.stderr
