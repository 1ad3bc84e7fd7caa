import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.cards import put
from support.plans import prepare_launch

from ttbundle.operate.maintain import caches_of
from ttbundle.runtime.base import hashes
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.bundle.parts import Report
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.targets.tenstorrent import Tenstorrent, tensors
from ttbundle.runtime.targets.tenstorrent.caches import Cache
from ttbundle.runtime.targets.tenstorrent.stored_caches import CachesPart

OTHER_WEIGHTS = f'[weights]\nrevision = "{"b" * 40}"'
KERNEL = "tt-metal-cache1/kernels/reader/2/brisc/brisc.elf"
PATHS = ("TT_CACHE_PATH", "TT_METAL_CACHE", "TT_METAL_RUNTIME_ROOT", "DFLASH_WEIGHTS", "HF_MODEL")
EARLY, HALF = (f"{name}_dtype_BFLOAT16_layout_TILE.tensorbin" for name in ("early", "half"))
TENSOR = "layer/0_dtype_BFLOAT8_B_layout_TILE.tensorbin"


@pytest.fixture(autouse=True)
def own_store(environ, tmp_path):
    environ["TTBUNDLE_CACHE_DIR"] = str(tmp_path / "store")


@pytest.fixture
def key_of(environ):
    def key(bundle, *argv, **env):
        return Path(prepare_launch(bundle, environ | env, argv)[1].env["TT_CACHE_PATH"]).parents[1].name

    return key


@pytest.fixture
def boot(environ, cards):
    """A start up to where vLLM would run. Yields its environment, and what says that it has answered."""

    @contextmanager
    def start(root, *argv, waiting=print, **env):
        launch, plan = prepare_launch(open_bundle(root, env), environ | env, argv)
        make_private(launch.private_dir)
        with Tenstorrent().claim(launch, waiting) as claim:
            target = claim.plan
            lay_out(plan._replace(directories=target.directories, links=target.links, files=target.files))
            mine = [position for position in range(4) if cards.address(position) in claim.chips]

            def answered():
                for position in mine:
                    cards.opened_by(position, 4242 + mine[0])
                claim.confirm({4242 + position for position in mine})
                for position in mine:
                    cards.opened_by(position)

            yield {name: Path(value) for name, value in claim.plan.env.items()}, answered

    return start


@pytest.fixture
def warm(boot):
    def fill(root, *argv, **env):
        with boot(root, *argv, **env) as (paths, answered):
            put(paths["TT_CACHE_PATH"] / TENSOR, "tensor")
            put(paths["TT_METAL_CACHE"] / KERNEL, "kernel")
            answered()
        return paths

    return fill


def is_warm(paths):
    return (paths["TT_CACHE_PATH"] / TENSOR).exists() and (paths["TT_METAL_CACHE"] / KERNEL).exists()


def test_bundles_that_differ_only_in_weights_share_kernels_and_no_tensors(make_bundle, warm, boot, tmp_path):
    shared = {"TT_CACHE_PATH": str(tmp_path / "shared")}
    warm(make_bundle().root, **shared)
    with boot(make_bundle(OTHER_WEIGHTS).root, **shared) as (paths, _):
        for name in ("TT_CACHE_PATH", "TT_CACHE_HOME"):
            assert paths[name].resolve().is_relative_to(tmp_path / "shared")
            assert not list(paths[name].iterdir())
        assert (paths["TT_METAL_CACHE"] / KERNEL).resolve(strict=True).is_relative_to(tmp_path / "shared")
    with boot(make_bundle().root, **shared) as (paths, _):
        assert is_warm(paths)


def test_all_that_shapes_a_cache_changes_its_key(make_bundle, key_of):
    bundle = make_bundle()
    keys = [
        key_of(bundle),
        key_of(bundle, "--profile", "sampling"),
        key_of(bundle, "--env", "QWEN_SDPA_BF8=0"),
        key_of(bundle, "--hf-overrides.num_hidden_layers", "2"),
        key_of(bundle, "--additional-config.tt.optimizations", "accuracy"),
        key_of(bundle, "--env", "LOG_SCALE=2"),
        key_of(bundle, "--max-num-seqs", "2"),
        key_of(bundle, "--block-size", "32"),
        key_of(bundle, "--load-format", "dummy"),
        key_of(bundle, "--keep-tensors"),
        key_of(bundle, MESH_DEVICE="P150x4"),
        key_of(bundle, TT_MODEL_WEIGHTS_REVISION="c" * 40),
        key_of(make_bundle(ttnn="b")),
        key_of(make_bundle(f'[weights]\nconfig_from = "a/b@{"c" * 40}"')),
        key_of(make_bundle(f'[drafter]\nweights = "a/b@{"c" * 40}"')),
        key_of(make_bundle("[drafter]\nblock = 4")),
    ]
    assert len(set(keys)) == len(keys)


def test_what_does_not_shape_a_cache_keeps_its_key(make_bundle, key_of):
    bundle = make_bundle()
    put(bundle.root / "vllm_models/qwen36/a.py", "")
    before = key_of(bundle)
    for stray in ("models/.a.py.swp", "models/a.py~", "ttnn/__pycache__/a.pyc"):
        put(bundle.site_packages / stray, "")
    assert before == key_of(bundle, "--port", "9", TT_VISIBLE_DEVICES="2,3")
    for quiet in ("VLLM_LOGGING_LEVEL=DEBUG", "TT_METAL_OPERATION_TIMEOUT_SECONDS=5", "OMP_NUM_THREADS=1"):
        assert before == key_of(bundle, "--env", quiet)
    other = '[serve]\ntool_call_parser = "hermes"\n[target.config]\ntrace_region_size = 1'
    renamed = make_bundle(other, name="renamed")
    put(renamed.root / "vllm_models/renamed/a.py", "")
    assert before == key_of(renamed)


@pytest.mark.parametrize("name", ["ttnn/__init__.py", "models/a.py", "../../../../vllm_models/qwen36/a.py"])
def test_an_edit_by_hand_meets_no_stale_cache_and_undoing_it_finds_the_old(make_bundle, warm, boot, name):
    bundle = make_bundle()
    file = put(bundle.site_packages.joinpath(name).resolve(), "bits = 8")
    warm(bundle.root)
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    for text in ("bits = 4", "bits = 8"):
        os.utime(put(file, text), ns=times)
        with boot(bundle.root) as (paths, _):
            assert is_warm(paths) == (text == "bits = 8")


def test_a_large_file_patched_in_place_changes_the_key(make_bundle, key_of, warm):
    bundle = make_bundle()
    library = put(bundle.site_packages / "ttnn/build/lib/_ttnncpp.so", "a" * 5_000_000)
    before = warm(bundle.root)["TT_CACHE_PATH"].parents[1].name
    assert key_of(bundle) == before
    put(library, "a" * 4_999_999 + "b")
    assert key_of(bundle) != before


@pytest.mark.parametrize("way", ["link", "editable", "root", "wheel"])
def test_an_edit_changes_the_key_wherever_the_server_finds_the_code(make_bundle, key_of, tmp_path, way):
    bundle = make_bundle(packages=[Package("my-ops", "1", "local", "my_ops.whl", "c" * 64)])
    site, file = bundle.site_packages, tmp_path / "checkout/models/b.py"
    if way == "link":
        (site / "models/demos").symlink_to(put(file, "").parent)
        (file.parent / "loop").symlink_to(file.parent)
        (file.parent / "dangling").symlink_to("nowhere")
    elif way == "editable":
        put(site / "checkout.pth", f"import os\n{tmp_path}/checkout\n")
    elif way == "root":
        file = bundle.root / "models/b.py"
    else:
        put(site / "my_ops-1.dist-info/RECORD", "ops/b.py,,\n../../../bin/ops,,\n")
        file = site / "ops/b.py"
    put(file, "bits = 8")
    before = key_of(bundle)
    put(file, "bits = 16")
    assert key_of(bundle) != before


def test_of_the_packages_from_an_index_only_those_asked_for_are_in_the_key(make_bundle, key_of):
    def key(**hashes):
        packages = [Package(name, "1", "index", "a.whl", digit * 64) for name, digit in hashes.items()]
        return key_of(make_bundle(packages=packages, requirements=["Kernels[fast]>=1"]))

    assert key(kernels="1", tqdm="1") == key(kernels="1", tqdm="2") != key(kernels="2", tqdm="2")


def test_an_authors_own_model_gets_a_cache_for_each_batch_size_and_context_length(make_bundle, key_of):
    bundle = make_bundle('[adapter]\nmain_class = "mine:Model"')
    arguments = [(), ("--max-num-seqs", "4"), ("--max-num-seqs", "2"), ("--max-model-len", "4K")]
    first, same, *others = (key_of(bundle, *each) for each in arguments)
    assert first == same
    assert len({first, *others}) == 3


def test_after_a_move_ttnn_sees_warm_caches_at_the_same_paths(make_bundle, warm, boot, tmp_path):
    bundle = make_bundle()
    before = warm(bundle.root)
    warm(bundle.root, "--profile", "sampling")
    moved = shutil.copytree(bundle.root, tmp_path / "else where", copy_function=shutil.copy)
    shutil.rmtree(bundle.root)
    with boot(moved) as (paths, _):
        assert is_warm(paths)
        assert [paths[name] for name in PATHS[1:]] == [before[name] for name in PATHS[1:]]
        assert paths["DFLASH_WEIGHTS"].resolve() == paths["DFLASH_WEIGHTS"]


def test_a_copy_does_not_take_the_paths_of_a_running_server(make_bundle, boot, environ):
    first, second = make_bundle(), make_bundle()
    with boot(first.root) as (one, _):
        printed = prepare_launch(second, environ)[1].env["TT_METAL_CACHE"]
        with boot(second.root) as (two, _):
            assert one["TT_METAL_CACHE"].resolve().is_relative_to(first.root)
            assert two["TT_METAL_CACHE"].resolve().is_relative_to(second.root)
            assert two["TT_METAL_CACHE"] == Path(printed)


def test_a_killed_boot_leaves_nothing_half_written_and_loses_nothing_whole(make_bundle, warm, boot):
    root = make_bundle().root
    for is_first in (True, False):
        if (child := os.fork()) == 0:
            with boot(root) as (paths, _):
                for name in (HALF, f"{EARLY}.7.{'a' * 32}.tmp", "mine.tensorbin"):
                    put(paths["TT_CACHE_PATH"] / name, "ten")
                os._exit(0)
        os.waitpid(child, 0)
        with boot(root) as (paths, _):
            assert not list(paths["TT_CACHE_PATH"].glob("*.*"))
            assert {path.name for path in root.glob(".tt_cache/*/.saved/**/*.*")} == {"mine.tensorbin"}
            assert is_warm(paths) != is_first
        warm(root)


def test_a_failed_boot_keeps_only_the_tensors_that_it_had_long_finished(make_bundle, boot):
    root = make_bundle().root
    with boot(root) as (paths, _):
        later = put(paths["TT_CACHE_PATH"] / EARLY, "tensor").stat().st_mtime + 100
        os.utime(put(paths["TT_CACHE_PATH"] / HALF, "ten"), (later, later))
    with boot(root) as (paths, _):
        assert [path.name for path in paths["TT_CACHE_PATH"].iterdir()] == [EARLY]
    assert not list(root.rglob(HALF))


@pytest.mark.parametrize("answers", [True, False])
def test_a_users_files_that_arrive_during_a_boot_are_never_lost(make_bundle, boot, environ, answers):
    bundle, names = make_bundle(launcher=True), ("notes.txt", "golden.tensorbin", EARLY)
    with boot(bundle.root, "--env", "OLD=1") as (paths, answered):
        for name in (*names, TENSOR):
            put(paths["TT_CACHE_PATH"] / name, name)
        os.utime(paths["TT_CACHE_PATH"] / EARLY, (0, 0))  # It was moved in.
        if answers:
            answered()
    caches_of(bundle, environ, prune=True)
    assert {path.name for path in paths["TT_CACHE_PATH"].rglob("*")} == set(names)


def test_a_second_boot_waits_until_the_first_has_answered(make_bundle, boot):
    root, queued, seen = make_bundle().root, threading.Event(), []

    def second():
        with boot(root, waiting=lambda _: queued.set()) as (paths, _):
            seen.append((paths["TT_CACHE_PATH"] / "a.tensorbin").read_text())

    thread = threading.Thread(target=second)
    with boot(root) as (paths, answered):
        put(paths["TT_CACHE_PATH"] / "a.tensorbin", "ten")
        thread.start()
        assert queued.wait(30)
        put(paths["TT_CACHE_PATH"] / "a.tensorbin", "tensor")
        answered()
        thread.join()
    assert seen == ["tensor"]


def test_caches_inside_the_folder_seed_an_empty_state(make_bundle, warm, boot, tmp_path):
    root = make_bundle().root
    warm(root)
    before = {path: path.lstat().st_mtime_ns for path in root.rglob("*")}
    with boot(root, TTBUNDLE_STATE_DIR=str(tmp_path / "state")) as (paths, answered):
        assert is_warm(paths)
        assert paths["TT_METAL_CACHE"].resolve().is_relative_to(tmp_path / "state")
        put(paths["TT_CACHE_PATH"] / TENSOR, "changed")
        answered()
    assert before == {path: path.lstat().st_mtime_ns for path in root.rglob("*")}


def test_pruning_removes_only_what_nothing_uses(make_bundle, warm, boot, environ, tmp_path):
    shared, bundle = {"TT_CACHE_PATH": str(tmp_path / "shared")}, make_bundle(launcher=True)
    warm(bundle.root, **shared)
    warm(bundle.root, "--profile", "sampling", **shared)
    warm(make_bundle(OTHER_WEIGHTS).root, **shared)
    stale = warm(bundle.root, "--env", "OLD=1", **shared)["TT_CACHE_PATH"]
    notes = put(tmp_path / "shared/P150x2/notes.txt", "not ours")
    [unused] = [cache for cache in caches_of(bundle, environ | shared, prune=False) if not cache.kept_for]
    assert (unused.tensor_bytes, unused.kernel_bytes, stale.exists()) == (6, 0, True)
    with boot(bundle.root, "--env", "LIVE=1", **shared):
        found = caches_of(bundle, environ | shared | {"MESH_DEVICE": "P150x4"}, prune=True)
    assert sorted(cache.kept_for for cache in found if cache.path.exists()) == [
        "a running server",
        "another bundle",
        "profile default",
        "profile default, sampling",
        "profile sampling",
    ]
    assert not stale.exists()
    assert notes.exists()


def test_a_shared_cache_goes_when_the_last_of_its_users_prunes(make_bundle, warm, environ, tmp_path):
    shared, bundles = (
        {"TT_CACHE_PATH": str(tmp_path / "shared")},
        [make_bundle(launcher=True), make_bundle(launcher=True)],
    )
    for bundle in bundles:
        stale = warm(bundle.root, "--env", "OLD=1", **shared)["TT_CACHE_PATH"]
    for bundle in bundles:
        assert stale.exists()
        caches_of(bundle, environ | shared, prune=True)
    assert not stale.exists()


def test_pruning_waits_for_the_install_that_tells_which_caches_are_current(make_bundle, environ):
    with pytest.raises(Failure, match=r"install\.sh"):
        caches_of(make_bundle(installed=False), environ, prune=True)


def test_a_users_files_in_a_cache_outlive_a_start_and_a_prune(make_bundle, warm, boot, environ):
    bundle = make_bundle(launcher=True)
    paths = warm(bundle.root, "--env", "TT_METAL_WATCHER=1")
    converted, compiled = paths["TT_CACHE_PATH"], paths["TT_METAL_CACHE"].resolve()
    os.utime(put(converted / "mine.tensorbin", "moved in"), (0, 0))
    put(converted / "notes.txt", "in the model's way")
    with boot(bundle.root, "--env", "TT_METAL_WATCHER=1"):
        assert [path.name for path in converted.iterdir()] == ["layer"]
    for path in (converted / "late.txt", compiled / "mine.cpp", (compiled / KERNEL).with_name("notes.txt")):
        put(path, path.name)
    assert all(cache.pruned for cache in caches_of(bundle, environ, prune=True))
    left = [path.read_text() for path in bundle.root.glob(".tt_cache/[!.]*/**/*") if path.is_file()]
    assert sorted(left) == ["in the model's way", "late.txt", "mine.cpp", "moved in", "notes.txt"]


@pytest.mark.parametrize("then", ["start", "prune", "repair"])
def test_a_users_own_tensors_and_kernels_are_never_lost(make_bundle, warm, boot, environ, then):
    bundle, argv = make_bundle(launcher=True), ("--env", "TT_METAL_WATCHER=1")
    paths = warm(bundle.root, *argv)
    converted, kernel = paths["TT_CACHE_PATH"], (paths["TT_METAL_CACHE"] / KERNEL).resolve()
    with boot(bundle.root, *argv) as (_, answered):
        answered()
        mine = [put(converted / "while-it-serves.tensorbin", "while-it-serves.tensorbin")]
    names = ("mine.cpp", "mine.o", "mine.elf", "brisc.20270101.elf", "../chlkc_math_old.cpp")
    mine += [kernel.parent / name for name in names]
    mine += [converted / "golden_dtype_FLOAT32_layout_TILE.tensorbin", converted / TENSOR]
    for path in mine:
        put(path, path.name[-6:])
    put(kernel.with_name("brisck.17197124587817984704.o"), "not yet renamed")
    if then == "start":
        with boot(bundle.root, *argv):
            assert not kernel.exists() and not list(converted.iterdir())
    elif then == "prune":
        caches_of(bundle, environ, prune=True)
        assert not kernel.exists()
    else:
        CachesPart().repair(bundle, environ, CachesPart().check(bundle, environ, quick=False).differences)
        assert not (converted / TENSOR).exists()
    assert {path.name for path in mine} <= {path.name for path in bundle.root.rglob("*")}


def test_a_start_reads_only_the_tensors_that_were_touched(make_bundle, warm, boot, monkeypatch):
    root, read = make_bundle().root, []
    tensor = warm(root)["TT_CACHE_PATH"] / TENSOR
    monkeypatch.setattr(hashes, "sha256_file", lambda path: read.append(path) or sha256_file(path))
    for touch, reads in ((False, []), (True, [tensor]), (False, [tensor])):
        if touch:
            os.utime(tensor, (0, 0))
        with boot(root) as (paths, answered):
            answered()
            assert is_warm(paths) and read == reads


def test_a_tensor_that_was_damaged_in_an_image_is_not_copied_to_the_state(make_bundle, warm, boot, tmp_path):
    root = make_bundle().root
    put(warm(root)["TT_CACHE_PATH"] / TENSOR, "TENSOR")
    [difference] = CachesPart().check(open_bundle(root, {}), {}, quick=True).differences
    assert difference.name == f"p300/{TENSOR}"
    with boot(root, TTBUNDLE_STATE_DIR=str(tmp_path / "state")) as (paths, _):
        assert not (paths["TT_CACHE_PATH"] / TENSOR).exists()


def test_kept_tensors_outlive_an_edit_and_reach_no_ordinary_start_or_archive(
    make_bundle, warm, boot, environ
):
    bundle = make_bundle(launcher=True)
    warm(bundle.root, "--keep-tensors")
    with boot(bundle.root) as (paths, _):
        assert not is_warm(paths)
    packed = [name for each in CachesPart().listings(bundle, environ, Report()) for name in each.tree.files]
    assert packed == ["cache.json", f"kernels/{KERNEL}"]
    put(bundle.root / "vllm_models/qwen36/a.py", "print()")
    put(bundle.site_packages / "models/a.py", "print()")
    with boot(bundle.root, "--keep-tensors") as (paths, _):
        assert is_warm(paths)
    assert any("--keep-tensors" in cache.about for cache in caches_of(bundle, environ, prune=False))
    assert tensors.KEPT in prepare_launch(bundle, environ, ["--keep-tensors"])[1].notes


def test_kernels_are_kept_apart_by_ttnn_its_switches_and_the_mock_alone(make_bundle, environ):
    def key(bundle, *argv):
        return Path(prepare_launch(bundle, environ, argv)[1].env["TTBUNDLE_KERNEL_CACHE"]).name

    bundle, patched, edited = make_bundle(), make_bundle(), make_bundle(OTHER_WEIGHTS)
    put(patched.site_packages / "ttnn/build/lib/_ttnncpp.so", "patched")
    put(edited.site_packages / "models/a.py", "print()")
    switches = ("--env", "TT_METAL_LOGGER_LEVEL=Debug", "--env", "QWEN_SDPA_BF8=0")
    assert key(bundle) == key(edited, "--profile", "sampling", *switches)
    others = [key(patched), key(make_bundle(ttnn="b")), key(bundle, "--mock-mesh")]
    assert len({key(bundle), key(bundle, "--env", "TT_METAL_KERNEL_MAP=1"), *others}) == 5


def test_a_kernel_compiled_at_one_opt_level_never_serves_another(make_bundle, environ):
    def key(*argv):
        return prepare_launch(bundle, environ, argv)[1].env["TTBUNDLE_KERNEL_CACHE"]

    bundle = make_bundle()
    adapter, keys = bundle.root / "vllm_models/qwen36", [key()]
    for path, text in (
        (bundle.site_packages / "models/op.py", "level = ttnn.KernelBuildOptLevel.O3"),
        (bundle.site_packages / "models/op.py", "level = ttnn.KernelBuildOptLevel.Os"),
        (adapter / "op.py", "level = getattr(ttnn.KernelBuildOptLevel, os.getenv('LEVEL', config.LEVEL))"),
        (adapter / "config.py", "LEVEL = 'O2'"),
    ):
        put(path, text)
        keys.append(key())
    keys.append(key("--env", "LEVEL=O1"))
    assert len(set(keys)) == len(keys)
    assert key("--env", "VLLM_LOGGING_LEVEL=DEBUG") == key()


@pytest.mark.parametrize(
    "name", ["ttnn/tt_metal/a.h", "models/a.cpp", "../../../../vllm_models/qwen36/a.cpp"]
)
def test_servers_share_kernels_at_once_only_if_their_sources_agree(make_bundle, warm, boot, tmp_path, name):
    shared = {"TT_CACHE_PATH": str(tmp_path / "shared")}
    first, same, edited = make_bundle(), make_bundle(OTHER_WEIGHTS), make_bundle("[drafter]\nblock = 4")
    put(edited.site_packages.joinpath(name).resolve(), "int x;")
    usual = warm(first.root, **shared)["TTBUNDLE_KERNEL_CACHE"]
    with boot(first.root, **shared):
        for bundle in (same, edited):
            with boot(bundle.root, **shared) as (paths, _):
                assert (paths["TTBUNDLE_KERNEL_CACHE"] == usual) == (bundle is same)
                assert (paths["TT_METAL_CACHE"] / KERNEL).exists()
    assert warm(edited.root, **shared)["TTBUNDLE_KERNEL_CACHE"] == usual


def test_only_a_start_beside_another_bundles_server_looks_at_ttnns_kernel_sources(
    make_bundle, warm, boot, tmp_path, monkeypatch
):
    shared, listed, scandir = {"TT_CACHE_PATH": str(tmp_path / "shared")}, [], os.scandir
    first, second = make_bundle(), make_bundle(OTHER_WEIGHTS)
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    warm(first.root, **shared)
    with boot(first.root, **shared):
        for bundle, argv in ((first, ["--profile", "sampling"]), (second, [])):
            with boot(bundle.root, *argv, **shared):
                assert any(path.endswith("runtime/hw") for path in listed) == (bundle is second)


def test_a_kernel_whose_compiling_was_cut_short_reaches_no_other_source(make_bundle, warm, boot):
    bundle = make_bundle()
    folder = warm(bundle.root)["TT_METAL_CACHE"].resolve()
    cut, empty = KERNEL.replace("reader", "cut"), KERNEL.replace("reader", "empty")
    put(put(folder / cut, "linked").with_name("brisck.17197124587817984704_15322.o"), "not yet renamed")
    put(folder / empty, "")
    put(bundle.site_packages / "models/a.cpp", "int x;")
    for root in (make_bundle().root, bundle.root):
        with boot(root) as (paths, _):
            assert [(paths["TT_METAL_CACHE"] / name).exists() for name in (KERNEL, cut, empty)] == [1, 0, 0]


def test_a_new_bundle_copies_the_kernels_of_an_installed_one_after_a_reboot(make_bundle, warm, boot, environ):
    first = make_bundle()
    Tenstorrent().after_install(first, environ | {"TTBUNDLE_SFPI_SOURCE": "nowhere"})
    warm(first.root)
    shutil.rmtree(prepare_launch(first, environ)[0].private_dir)
    with boot((second := make_bundle(OTHER_WEIGHTS)).root) as (paths, _):
        assert (paths["TT_METAL_CACHE"] / KERNEL).resolve(strict=True).is_relative_to(second.root)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files to another user")
def test_kernels_are_never_copied_from_another_users_folder(make_bundle, warm, boot):
    os.chown(warm(make_bundle().root)["TTBUNDLE_KERNEL_CACHE"], 12345, 12345)
    with boot(make_bundle().root) as (paths, _):
        assert not list(paths["TT_METAL_CACHE"].iterdir())


def test_the_first_releases_kernels_stay_warm_at_their_old_path(make_bundle, boot, environ):
    bundle = make_bundle(launcher=True)
    old = bundle.root / ".tt_cache" / ("0" * 16)
    alias = prepare_launch(bundle, environ)[0].private_dir / f"tt-{old.name}"
    put(old / f"kernels/{KERNEL}.dephash", f'"{alias}/root/runtime/hw/kernel_brisc.ld"\t1\n')
    tensor = put(old / "tensors" / EARLY, "1234")
    Cache(old).update(about="qwen36, profile default, P150x2", booted=True, tensors={tensor.name: 4})
    caches_of(bundle, environ, prune=True)
    assert not tensor.exists()
    with boot(bundle.root) as (paths, _):
        assert paths["TT_METAL_CACHE"] == alias / "kernels"
        assert (alias / f"kernels/{KERNEL}.dephash").exists() and not (alias / "python").exists()
    with boot(make_bundle(at=bundle.root.name, ttnn="b").root) as (paths, _):
        assert not list(paths["TT_METAL_CACHE"].iterdir())
