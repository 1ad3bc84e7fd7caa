import fcntl
import os
import random
import shutil
import subprocess
import sys

import pytest
from support.bundles import clean_env, run
from support.small import SITE, put, saved_in, snapshot

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import open_bundle
from ttbundle.ship.archive.pack import pack
from ttbundle.ship.archive.reader import extract
from ttbundle.ship.archive.unpack import unpack
from ttbundle.verify.outcome import verify

MODULE = f"venv/{SITE}/demo/__init__.py"
STATE = (".tt_cache/key/tensors/t", ".run/8000/server.log", ".hf/token", ".saved/1/old", "notes.txt")

# Dies at its nth change to the disk.
DYING = """
import os, pathlib, sys
from ttbundle.ship.archive.unpack import unpack
left, pid = int(sys.argv[1]), os.getpid()
def watch(event, arguments):
    global left
    if event in ("os.link", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "ctypes.dlsym"):
        left -= 1
        if left == 0:
            os.kill(pid, 9)
sys.addaudithook(watch)
unpack(pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3]), {})
print(-left)
"""


@pytest.fixture(scope="module")
def newer(home, make, spec):
    """The next version, packed without its weights and with them."""
    folder = make(home / "newer/tiny", spec + "[serve]\nmax_num_seqs = 2\n", demo="ANSWER = 2\n")
    options = {"warm": False, "keep_edits": False}
    return [pack(folder, home / f"{each}.tar.zst", {}, weights=each, **options) for each in (False, True)]


def test_an_update_keeps_the_state_and_the_weights_and_saves_the_edits(bundle, newer):
    edits = (MODULE, "run.sh", f"venv/{SITE}/added.py", "vllm_models/x/added.py", "shadow.py")
    for name in (*STATE, *edits, "model-dir/config.json"):
        put(bundle / name)
    bundle.chmod(0o750)
    weights, inode = snapshot(bundle / "model-dir"), (bundle / STATE[0]).stat().st_ino
    result = unpack(newer[0].archive, bundle, {})
    assert result.updated and (bundle / MODULE).read_text() == "ANSWER = 2\n"
    assert all((bundle / name).read_text() == "mine" for name in STATE)
    assert (snapshot(bundle / "model-dir"), (bundle / STATE[0]).stat().st_ino) == (weights, inode)
    assert saved_in(bundle) == dict.fromkeys((*edits, "old"), b"mine")
    assert all(path.exists() for path in result.saved)
    assert bundle.stat().st_mode & 0o777 == 0o750 and list(bundle.parent.iterdir()) == [bundle]

    unpack(newer[1].archive, bundle, {})
    assert saved_in(bundle)["model-dir/config.json"] == b"mine"
    assert verify(bundle, {}, repair=False).findings.digest == newer[1].digest


@pytest.mark.parametrize(
    "record", [".ttbundle/files.json", ".ttbundle/plan.json", "venv/.ttbundle/contents.json"]
)
def test_unpacking_again_fixes_a_damaged_record_and_loses_no_edit(bundle, newer, record):
    put(bundle / record, "{")
    put(bundle / MODULE)
    put(bundle / "run.sh")
    unpack(newer[1].archive, bundle, {})
    assert saved_in(bundle).items() >= {MODULE: b"mine", "run.sh": b"mine"}.items()
    assert verify(bundle, {}, repair=False).exit_code == 0


def test_a_folder_that_is_not_this_bundle_is_left_alone(local, newer, tmp_path):
    put(tmp_path / "documents/thesis.txt")
    before = snapshot(tmp_path)
    for name, cause in (
        ("documents", "not a bundle"),
        ("documents/thesis.txt", "not a bundle"),
        ("local", "contains own"),
    ):
        with pytest.raises(BadUsage, match=cause):
            unpack(newer[0].archive, tmp_path / name, {})
    assert snapshot(tmp_path) == before


def test_the_folder_may_be_empty_or_behind_a_link_or_left_unnamed(newer, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path)
    assert unpack(newer[0].archive, tmp_path / "link", {}).bundle == tmp_path / "empty"
    assert unpack(newer[0].archive, None, {}).bundle == tmp_path / "tiny"
    assert (tmp_path / "link").is_symlink() and snapshot(tmp_path / "empty") == snapshot(tmp_path / "tiny")


@pytest.mark.parametrize("held", ["venv", "model-dir"])
def test_a_folder_that_a_server_runs_from_is_not_replaced(bundle, packed, held):
    archive = packed(bundle, weights=True)
    put(bundle / held / "config.json")
    before, descriptor = snapshot(bundle), os.open(bundle / held, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    with pytest.raises(Failure, match="--stop"):
        unpack(archive, bundle, {})
    os.close(descriptor)
    assert snapshot(bundle) == before


def test_other_packages_go_beside_those_that_a_server_uses(bundle, newer):
    before = snapshot(bundle / "venv")
    with locked(bundle / "venv", shared=True, folder=True):
        for _ in range(2):
            unpack(newer[0].archive, bundle, {})
    assert snapshot(bundle / "venv") == before
    assert [*bundle.glob(".venv.[0-9]")] == [open_bundle(bundle, {}).venv]
    assert (open_bundle(bundle, {}).site_packages / "demo/__init__.py").read_text() == "ANSWER = 2\n"


def test_folders_that_are_the_same_stay_as_they_are_under_a_running_server(bundle, packed):
    archive, folders = packed(bundle, weights=True), [bundle / "venv", bundle / "model-dir"]
    before = [folder.stat().st_ino for folder in folders]
    put(bundle / "README.md")
    with locked(folders[0], shared=True, folder=True), locked(folders[1], shared=True, folder=True):
        unpack(archive, bundle, {})
    assert [folder.stat().st_ino for folder in folders] == before
    assert saved_in(bundle) == {"README.md": b"mine"}


def test_a_file_written_into_the_old_environment_while_the_archive_arrives_is_saved(
    bundle, newer, monkeypatch
):
    def slow_extract(*args):
        put(bundle / "venv/late.txt")
        extract(*args)

    monkeypatch.setattr("ttbundle.ship.archive.unpack.extract", slow_extract)
    unpack(newer[0].archive, bundle, {})
    assert saved_in(bundle) == {"venv/late.txt": b"mine"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_roots_update_leaves_the_folder_to_its_owner(bundle, newer):
    run("chown", "-hR", "65534", bundle)
    unpack(newer[1].archive, bundle, {})
    assert {path.lstat().st_uid for path in (bundle, *bundle.rglob("*"))} == {65534}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ('mount --bind data "$1/model-dir" && "${@:3}" unpack "$2" -o "$1"', "is mounted inside"),
        ('mount -t tmpfs -o size=64k none data && "${@:3}" unpack "$2" -o data/x', "kB free"),
        ('mount -t tmpfs -o size=64k none data && "${@:3}" pack "$1" -o data/x', "The disk is full"),
    ],
)
def test_a_mount_in_the_way_or_a_small_disk_is_refused(bundle, newer, tmp_path, script, cause):
    if run("unshare", "-rm", "true").returncode:
        pytest.skip("this host allows no mount namespace")
    kept = put(tmp_path / "data/kept")
    arguments = [bundle, newer[1].archive, sys.executable, "-m", "ttbundle"]
    result = run("unshare", "-rm", "bash", "-c", f"{script}; ls -A data", "-", *arguments, cwd=tmp_path)
    assert cause in result.stderr and result.stdout.split() in ([], ["kept"]) and kept.exists()


def test_a_truncated_archive_leaves_the_older_version_as_it_was(bundle, newer, tmp_path):
    data, before = newer[1].archive.read_bytes(), snapshot(bundle)
    for length in (len(data) // 2, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(Failure, match="cut short"):
            unpack(tmp_path / "cut", bundle, {})
    assert snapshot(bundle) == before and len(list(tmp_path.iterdir())) == 2


def test_a_kill_at_any_moment_leaves_the_old_or_the_new_whole_and_the_next_run_succeeds(
    bundle, newer, tmp_path
):
    for name in (*STATE, MODULE):
        put(bundle / name)
    old, new = verify(bundle, {}, repair=False).findings.digest, newer[1].digest

    def killed_at(step):
        folder = shutil.copytree(bundle, tmp_path / str(step) / "tiny", symlinks=True)
        command = [sys.executable, "-c", DYING, str(step), newer[1].archive, folder]
        return folder, subprocess.run(command, env=clean_env(), capture_output=True)

    steps, seen = int(killed_at(0)[1].stdout), set()
    kills = int(os.environ.get("TTBUNDLE_TEST_KILLS", "2"))
    # The first steps make the new folder, and most of the others delete the old one.
    for step in {10, steps - 10, *random.Random(1).sample(range(1, steps // 3), kills)}:
        folder, result = killed_at(step)
        assert result.returncode == -9
        seen.add(verify(folder, {}, repair=False).findings.digest)
        assert all((folder / name).read_text() == "mine" for name in STATE)
        unpack(newer[1].archive, folder, {})
        assert verify(folder, {}, repair=False).findings.digest == new
        assert saved_in(folder)[MODULE] == b"mine" and list(folder.parent.iterdir()) == [folder]
    assert seen == {old, new}
