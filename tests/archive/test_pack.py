import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import zstandard
from support.bundles import clean_env, offline_env, run, succeeds, ttbundle
from support.hub import tiny_model
from support.plans import prepare_launch
from support.scene import MADE_UP_TOKEN
from support.small import LONG, SITE, TAG, flip, put, small_bundle, snapshot

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.targets.tenstorrent.caches import Cache
from ttbundle.runtime.weights.folders import locate
from ttbundle.runtime.weights.marker import Digests, read_marker
from ttbundle.ship.archive import layout
from ttbundle.ship.archive.layout import FILE, MANIFEST, Manifest, Member
from ttbundle.ship.archive.pack import write_archive
from ttbundle.ship.archive.unpack import unpack
from ttbundle.verify.outcome import verify

MODULE = f"venv/{SITE}/demo/__init__.py"


def plain(archive):
    return zstandard.ZstdDecompressor().stream_reader(archive.read_bytes()).read()


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(plain(archive))) as opened:
        return {member.name.partition("/")[2]: member for member in opened}


def extracted(archive, folder):
    folder.mkdir()
    done = subprocess.run(["tar", "-xC", folder], input=plain(archive), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    (top,) = folder.iterdir()
    return top


def test_plain_tar_and_unpack_give_back_the_bundle(bundle, packed, tmp_path):
    archive = packed(bundle, weights=True)
    wanted = {n: v for n, v in snapshot(bundle).items() if not n.startswith((".hf/", ".venv.", ".cache/"))}
    assert f"venv/{LONG}" in wanted and f".ttbundle/ttbundle/runtime/__pycache__/run.{TAG}.pyc" in wanted
    by_tar, by_us = extracted(archive, tmp_path / "x"), unpack(archive, tmp_path / "y", {})
    for folder in (by_tar, by_us.bundle):
        assert {
            n: v for n, v in snapshot(folder).items() if not n.startswith((".hf/", ".cache/", MANIFEST))
        } == wanted
        outcome = verify(folder, {}, repair=False)
        assert (outcome.exit_code, outcome.findings.digest) == (0, by_us.digest)


def test_an_archive_says_nothing_of_its_host_and_is_the_same_from_any(bundle, original, packed):
    first = packed(original, weights=True).read_bytes()
    shutil.rmtree(bundle / ".ttbundle/ttbundle/__pycache__")
    archive = packed(bundle, weights=True)
    assert archive.read_bytes() == first
    assert bytes(original.parent) not in plain(archive)
    listed = members(archive)
    assert next(iter(listed)) == MANIFEST
    assert {(m.uid, m.gid, m.uname, m.gname, m.name.split("/")[0]) for m in listed.values()} == {
        (0, 0, "", "", "tiny")
    }
    assert not any(member.islnk() for member in listed.values())


def test_tokens_logs_and_other_state_are_never_packed_whatever_the_options(make, spec, packed, tmp_path):
    bundle = make(tmp_path / "tt", spec.replace('"cpu"', '"tenstorrent"\nmesh = "P150"'))
    for name in (
        *(".hf/token", ".hf/stored_tokens", ".run/8000/server.log", ".saved/1/run.sh", ".env", "notes.txt"),
        *(
            ".cache/mock-mesh/k/cache.json",
            ".cache/home/.netrc",
            ".tt_cache/k/tensors/half",
            "sfpi/.partial/x",
        ),
        *(
            "vllm_models/a/.env",
            "model-dir/token",
            "model-dir/.git/config",
            "venv/pip.log",
            ".model-dir.new/x",
        ),
    ):
        put(bundle / name, "hf_SECRET")
    put(bundle / "sfpi/7.1/compiler/bin/g++").chmod(0o755)
    archive = packed(bundle, weights=True, warm=True, keep_edits=True)
    assert b"hf_SECRET" not in plain(archive)
    assert members(archive)["sfpi/7.1/compiler/bin/g++"].mode == 0o755


def test_weights_go_in_only_when_asked_and_are_fetched_if_need_be(bundle, packed, env, tmp_path):
    assert "model-dir" not in members(packed(bundle))
    shutil.rmtree(bundle / "model-dir")
    succeeds(ttbundle("pack", bundle, "--weights", cwd=tmp_path, env=env))
    assert "model-dir/config.json" in members(tmp_path / "my bundle.tar.zst")


def test_the_drafter_comes_along_from_a_separate_state_and_needs_no_network(hub, home, env, packed, tmp_path):
    hub.add("org/with-mtp", tiny_model(mtp=True))
    hub.add("org/drafter", tiny_model(fill=2))
    spec = """
        name = "drafted"
        weights.repo = "org/with-mtp"
        target = {kind = "tenstorrent", mesh = "P150x2", config.sample_on_device_mode = "decode_only"}
        serve.max_num_seqs = 4
        drafter.weights = "org/drafter"
    """
    folder = small_bundle(tmp_path / "drafted", spec, home / "store")
    archive = packed(folder, env | {"TTBUNDLE_STATE_DIR": str(tmp_path / "state")}, weights=True)
    there = extracted(archive, tmp_path / "x")
    assert not list(folder.glob("*-dir*")) and len(list(there.glob("drafter-dir-*"))) == 1
    prepared = run(there / "prepare_model_dir.py", env=offline_env(TTBUNDLE_STATE_DIR=tmp_path / "new"))
    assert succeeds(prepared).stdout == f"{there}/model-dir\n"


def test_local_shards_are_stored_once_and_share_no_inode(local, packed, tmp_path):
    archive = packed(local, weights=True)
    shards = [path.name for path in local.glob("weights/*.safetensors")]
    assert [name for name in members(archive) if name.endswith(shards[0])] == [f"weights/{shards[0]}"]
    for folder in (extracted(archive, tmp_path / "x"), unpack(archive, tmp_path / "y", {}).bundle):
        assert verify(folder, {}, repair=False).exit_code == 0
        succeeds(run(folder / "prepare_model_dir.py", env=offline_env()))
        assert [path.stat().st_nlink for path in folder.glob("*/*.safetensors")] == [1] * 2 * len(shards)


def test_an_archive_links_two_shards_only_if_the_bundle_does(local, packed, tmp_path):
    put(local / "model-dir/config.json", "{}")
    shard = sorted(local.glob("weights/*.safetensors"))[0]
    (local / "model-dir" / shard.name).unlink()
    os.link(shard, local / "model-dir" / shard.name)
    archive = packed(local, weights=True, keep_edits=True)
    assert [name for name, member in members(archive).items() if member.islnk()] == [
        f"model-dir/{shard.name}"
    ]
    assert (unpack(archive, tmp_path / "y", {}).bundle / "model-dir" / shard.name).stat().st_nlink == 1


def test_a_folder_that_fails_verify_is_refused_unless_the_edits_are_to_be_kept(bundle, packed, tmp_path):
    put(bundle / MODULE, "ANSWER = 43\n")
    put(bundle / f"venv/{SITE}/added.py")
    (bundle / "README.md").unlink()
    flip(bundle / "model-dir/config.json")
    with pytest.raises(
        Failure, match=r"(?s)missing: README\.md.*demo/__init__\.py.*config\.json.*--keep-edits"
    ):
        packed(bundle)
    assert [path.name for path in tmp_path.iterdir()] == [bundle.name]
    result = unpack(packed(bundle, weights=True, keep_edits=True), tmp_path / "y", {})
    here, there = (verify(folder, {}, repair=False).to_json() for folder in (bundle, result.bundle))
    assert there["problems"] == here["problems"] and there["digest"] == here["digest"] == result.digest


@pytest.mark.parametrize("name", ["README.md", MODULE, "model-dir/config.json"])
def test_an_edit_that_holds_a_token_is_not_kept(bundle, packed, name):
    put(bundle / name, MADE_UP_TOKEN)
    with pytest.raises(BadUsage, match="looks like a secret"):
        packed(bundle, weights=True, keep_edits=True)


def test_a_link_out_of_the_folder_is_not_an_edit_that_can_be_kept(bundle, packed, tmp_path):
    (bundle / f"venv/{SITE}/mine").symlink_to(tmp_path)
    with pytest.raises(Failure, match="may leave the folder"):
        packed(bundle, keep_edits=True)


def test_a_recipe_and_an_output_inside_the_bundle_are_refused(bundle, packed):
    assert ttbundle("pack", bundle, "-o", bundle / "run.sh").returncode == BadUsage.exit_code
    shutil.rmtree(bundle / "venv")
    with pytest.raises(Failure, match=r"not installed(?s:.*)install\.sh"):
        packed(bundle)


def test_a_file_that_changes_after_the_check_spoils_the_archive(tmp_path):
    source = put(tmp_path / "file", "new")
    manifest = Manifest("tiny", f"sha256:{'0' * 64}", [Member(FILE, "file", 3, "0" * 64)])
    with pytest.raises(Failure, match="changed while it was being packed"):
        write_archive(manifest, {"file": str(source)}, 0, io.BytesIO())


def test_a_file_of_over_eight_gigabytes_has_its_size_in_its_header():
    block = layout.header("top", Member(FILE, "big", 10**10))
    assert tarfile.TarInfo.frombuf(block, "utf-8", "strict").size == 10**10


def test_warm_caches_are_those_of_finished_boots_and_are_found_at_the_other_end(make, spec, packed, tmp_path):
    def caches_of(folder, environ):
        env = prepare_launch(open_bundle(folder, environ), environ)[1].env
        return Cache(Path(env["TT_CACHE_PATH"]).parents[1]), Cache(Path(env["TTBUNDLE_KERNEL_CACHE"]))

    folder = make(tmp_path / "tt", spec.replace('"cpu"', '"tenstorrent"\nmesh = "P150"'))
    environ = {"TT_CACHE_PATH": str(tmp_path / "elsewhere"), "TTBUNDLE_HOST_ROOT": str(tmp_path / "host")}
    tensors, kernels = caches_of(folder, environ)
    for name in ("whole", "cut", "unlisted"):
        put(tensors.tensors / name, "1234")
    for name in ("a/.build_state", "a/build.log", "cut/brisc.elf", "cut/brisck.17197124587817984704_8.o"):
        put(kernels.kernels / "tt-metal-cache1" / name, "1234")
    tensors.update(tensors={"whole": 4, "cut": 9})
    Cache(tensors.folder.with_name("of-other-weights")).update(booted=True)
    assert ".tt_cache" not in members(packed(folder, environ, warm=True))
    for cache in (tensors, kernels):
        cache.update(booted=True)
    assert ".tt_cache" not in members(packed(folder, environ))
    there = extracted(packed(folder, environ, weights=True, warm=True), tmp_path / "x")
    tensors, kernels = caches_of(there, {"TTBUNDLE_HOST_ROOT": environ["TTBUNDLE_HOST_ROOT"]})
    assert set((there / ".tt_cache").iterdir()) == {tensors.folder, kernels.folder}
    assert tensors.record()["booted"] and set(snapshot(tensors.folder)) == {"cache.json", "tensors/whole"}
    assert set(snapshot(kernels.folder)) == {"cache.json", "kernels/tt-metal-cache1/a/.build_state"}


def test_a_large_shard_goes_through_a_pipe_in_constant_memory_and_is_not_read_again(make, tmp_path):
    length, model = 300_000_000, tmp_path / "model"
    put(model / "config.json", '{"architectures": ["LlamaForCausalLM"]}')
    header = json.dumps({"w": {"dtype": "U8", "shape": [length], "data_offsets": [0, length]}}).encode()
    noise = os.urandom(length // 100)
    with (model / "model.safetensors").open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *[noise] * 100])
    folder = make(tmp_path / "big", 'name = "big"\n[weights]\npath = "model"\n[target]\nkind = "cpu"\n')
    # A child's peak starts at its parent's, so a small parent stands between.
    peak = "import subprocess as s, sys, resource as r; s.run(sys.argv[1:], check=True)"
    peak += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    script = 'set -o pipefail; "$@" pack big --weights -o - 2>pack | "$@" unpack - -o there 2>unpack'
    command = [sys.executable, "-c", peak, sys.executable, "-m", "ttbundle"]
    succeeds(run("bash", "-c", script, "-", *command, cwd=tmp_path, env=clean_env()))
    assert all(int((tmp_path / name).read_text().split()[-1]) < 150_000 for name in ("pack", "unpack"))
    there = open_bundle(tmp_path / "there", {})
    known = Digests.of(there.root, there.root / "weights", read_marker(there.root / "weights")).hash_small()
    assert known == there.plan.weights.files
    succeeds(run(there.root / "prepare_model_dir.py", env=offline_env()))
    assert locate(there, there.plan.profile("default"), {}).ready
    assert there.plan == open_bundle(folder, {}).plan


@pytest.mark.parametrize("closed", ["*/*.safetensors", "weights"])
def test_private_weights_stay_private_in_an_archive_and_out_of_it(local, packed, tmp_path, closed):
    def first_line(archive):
        return json.loads(plain(archive)[layout.BLOCK :].partition(b"\n")[0])

    archive = packed(local, weights=True)
    assert (archive.stat().st_mode, first_line(archive)["format"]) == (
        put(tmp_path / "new").stat().st_mode,
        1,
    )
    for path in local.glob(closed):
        path.chmod(path.stat().st_mode & 0o700)
    archive = packed(local, weights=True)
    assert (archive.stat().st_mode & 0o777, first_line(archive)["format"]) == (0o600, 2)
    for folder in (extracted(archive, tmp_path / "x"), unpack(archive, tmp_path / "y", {}).bundle):
        succeeds(run(folder / "prepare_model_dir.py", env=offline_env()))
        assert [path.stat().st_mode & 0o777 for path in folder.glob("*/*.safetensors")] == [0o600] * 4
        assert verify(folder, {}, repair=False).exit_code == 0


def test_the_archive_of_a_private_folder_is_private(bundle, packed):
    bundle.chmod(0o700)
    assert packed(bundle).stat().st_mode & 0o777 == 0o600
