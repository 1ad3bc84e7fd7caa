import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support.bundles import offline_env, run, succeeds, ttbundle
from support.mirror import PYTHON, SITE, make_wheel
from support.small import flip, put, saved_in

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.programs import in_child
from ttbundle.runtime.bundle import UNCOMPILED
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.packages.install import require_platform
from ttbundle.runtime.packages.pin import update_lock
from ttbundle.runtime.packages.store import Store
from ttbundle.spec.catalog import CATALOG

TOOL = f"venv/{SITE}/tool/__init__.py"

TENSTORRENT = {
    "target": 'kind = "tenstorrent"\nmesh = "P150"',
    "rest": '[adapter]\narch = "LlamaForCausalLM"\nmain_class = "mine:Model"',
}


def install(bundle, env, *args, **options):
    return run("bash", bundle / "install.sh", *args, env=env, **options)


def tool_says(bundle):
    return succeeds(run(bundle / "venv/bin/tool")).stdout.split()[0]


def edit_in_place(path, old, new):
    with path.open("r+") as file:
        text = file.read().replace(old, new)
        file.seek(0)
        file.write(text)


def test_an_install_works_from_anywhere_and_then_does_nothing(build, env, mirror, tmp_path):
    bundle = build()
    (tmp_path / "uv.toml").write_text("not toml")
    (tmp_path / "json.py").write_text("raise SystemExit('the caller\\'s file ran')")
    stray = {"PYTHONPATH": str(tmp_path), "PYTHONHOME": "/nowhere", "UV_OVERRIDE": "/nowhere", "CDPATH": "/"}
    assert "Fetching 6 conda-forge packages" in succeeds(install(bundle, env | stray, cwd=tmp_path)).stderr
    assert tool_says(bundle) == "original"
    assert list((bundle / TOOL).parent.glob("__pycache__/__init__.*.pyc"))
    assert (bundle / "venv/include/Python.h").exists()
    assert (bundle / f"venv/{SITE}/vllm-0.1+cpu.dist-info/METADATA").read_text().count("Name: vllm\n") == 1

    before = {path: path.lstat().st_mtime_ns for path in bundle.rglob("*")}
    mirror.requests.clear()
    assert succeeds(install(bundle, env)).stderr.strip().endswith("is up to date")
    assert before == {path: path.lstat().st_mtime_ns for path in bundle.rglob("*")}
    assert mirror.requests == []


def test_a_folder_survives_copies_and_moves_without_its_original_or_the_store(build, env, tmp_path):
    bundle = build("--install")
    assert not [p for p in bundle.rglob("*") if p.is_file() and bytes(tmp_path) in p.read_bytes()]
    succeeds(run("cp", "-a", bundle, tmp_path / "copy"))
    shutil.rmtree(bundle)
    shutil.rmtree(tmp_path / "store")
    moved = (tmp_path / "copy").rename(tmp_path / "moved with space")
    assert str(moved) in succeeds(run(moved / "venv/bin/tool")).stdout
    assert "up to date" in succeeds(install(moved, offline_env(TTBUNDLE_CACHE_DIR=tmp_path / "store"))).stderr


def test_an_edit_takes_effect_in_its_own_bundle_and_no_other(build, tmp_path):
    one, two = build("--install", folder="one"), build("--install", folder="two")
    times = (one / TOOL).stat()
    edit_in_place(one / TOOL, "original", "modified")
    os.utime(one / TOOL, ns=(times.st_atime_ns, times.st_mtime_ns))
    three = build("--install", folder="three")
    assert [tool_says(each) for each in (one, two, three)] == ["modified", "original", "original"]


def test_edits_are_saved_and_named_before_a_new_environment_replaces_them(build, env, mirror):
    bundle = build("--install")
    edit_in_place(bundle / TOOL, "original", "modified")
    (bundle / f"venv/{SITE}/mine.py").write_text("mine")
    for name in ("venv/.ttbundle/notes.py", f"venv/{SITE}/tool/__pycache__/notes.py"):
        put(bundle / name)
    mirror.add_wheel("extra", "1.0")
    said = succeeds(install(build(packages='requirements = ["extra"]'), env)).stderr
    assert f"Saved your {TOOL}" in said
    assert sorted(Path(name).stem for name in saved_in(bundle)) == ["__init__", "mine", "notes", "notes"]
    assert tool_says(bundle) == "original"


@pytest.mark.parametrize("file", ["tool-1.0-py3-none-any.whl", "libgcc-1-0.tar.bz2"])
def test_a_download_that_is_not_the_pinned_file_is_refused(build, env, mirror, file):
    bundle = build()
    (path,) = mirror.root.rglob(file)
    if file.endswith(".whl"):
        make_wheel(path.parent, "tool", "1.0", {"tool.py": "WORD = 'swapped'"})
    else:
        shutil.copy(path.with_name("libzlib-1-0.tar.bz2"), path)
    result = install(bundle, env)
    assert result.returncode == 1
    assert "not the file that was pinned" in result.stderr
    assert not [path for path in bundle.glob("*venv*") if path.is_dir()]


def test_a_changed_wheel_of_the_bundles_own_is_refused(build, env, tmp_path):
    bundle = build("--wheel", make_wheel(tmp_path, "mine", "1.0"))
    make_wheel(bundle / "wheels", "mine", "1.0", {"mine.py": "other"})
    result = install(bundle, env)
    assert result.returncode == 1
    assert "--wheel" in result.stderr


@pytest.mark.parametrize(
    "damage", ["packages/*/files/**/tool/part7.py", "bytecode/**/part7.*", "[pb]*/*/tree.json"]
)
def test_a_damaged_store_is_fixed_unaided(build, tmp_path, damage):
    shutil.rmtree(build("--install", folder="first"))
    damaged = list((tmp_path / "store").glob(damage))
    assert damaged
    for path in damaged:
        path.write_bytes(path.read_bytes().swapcase())
    bundle = build("--install")
    assert (
        succeeds(run(bundle / "venv/bin/python", "-c", "import tool.part7 as p; print(p.NUMBER)")).stdout
        == "7\n"
    )


def test_eight_installs_at_once_download_once_while_the_store_is_pruned(build, env, mirror, tmp_path):
    bundles = [build(), *(shutil.copytree(tmp_path / "bundle", tmp_path / f"copy{n}") for n in range(3))]
    mirror.requests.clear()
    running = [subprocess.Popen(["bash", each / "install.sh"], env=env) for each in bundles * 2]
    succeeds(ttbundle("cache", "prune", env=env))
    assert [process.wait() for process in running] == [0] * 8
    assert {tool_says(bundle) for bundle in bundles} == {"original"}
    assert sum("libgcc" in path for path in mirror.requests) == 1


def test_two_wheels_that_hold_one_path_do_not_mix_in_the_store(build, mirror):
    for name in ("left", "right"):
        mirror.add_wheel(name, "1.0", {"common.py": f"OWNER = {name!r}"})
    build("--install", packages='requirements = ["left", "right"]')
    for name in ("left", "right"):
        alone = build("--install", folder=name, packages=f'requirements = ["{name}"]')
        assert name in (alone / f"venv/{SITE}/common.py").read_text()


def test_another_place_for_the_environment_is_honoured_only_if_it_came_from_this_lock(build, env, tmp_path):
    bundle = build()
    succeeds(install(bundle, env, "elsewhere", cwd=tmp_path))

    def python_under(venv):
        printed = succeeds(run(bundle / "run.sh", "--print-json", env=env | {"VENV": str(venv)}))
        return json.loads(printed.stdout)["argv"][0]

    assert python_under(tmp_path / "elsewhere") == str(tmp_path / "elsewhere/bin/python")
    assert python_under(tmp_path / "spec") == str(bundle / "venv/bin/python")


@pytest.mark.parametrize("place", ["spec", "bundle"])
def test_a_folder_that_is_no_environment_is_never_replaced(build, env, tmp_path, place):
    result = install(build(), env, tmp_path / place)
    assert result.returncode == 2
    assert list((tmp_path / place).glob("*.toml"))


def test_an_environment_that_a_server_runs_from_is_not_replaced(build, env, tmp_path):
    bundle = build("--install")
    build("--wheel", make_wheel(tmp_path, "mine", "1.0"))
    held = os.open(bundle / "venv", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_SH)
    succeeds(install(bundle, env))
    result = install(bundle, env, bundle / "venv")
    os.close(held)
    assert [path.parts[len(bundle.parts)] for path in bundle.glob(f"*/{SITE}/mine*.dist-info")] == [".venv.1"]
    assert result.returncode == 1
    assert "a server is running" in result.stderr


def test_with_no_network_it_names_the_source_and_exits_8(build, env, mirror):
    bundle = build()
    mirror.__exit__()
    result = install(bundle, env)
    assert result.returncode == 8
    assert "conda-forge" in result.stderr
    assert "Traceback" not in result.stderr


def test_arguments_that_vllm_refuses_fail_the_install_and_name_their_profile(build, env):
    result = install(build(rest='[profiles.odd.serve]\nargs = ["--no-such-flag"]'), env)
    assert result.returncode == 1
    assert "profile odd: unrecognized arguments: --no-such-flag" in result.stderr
    assert install(build(), env).returncode == 0


def test_the_tenstorrent_stack_builds_no_source_and_finishes_without_a_plugin(build, env):
    bundle = build(**TENSTORRENT)
    lock = read_lock(bundle / "bundle.lock")
    assert lock.find("numpy").version == "1.26"
    assert lock.find("vllm").requires == ("tool", "numpy")
    result = install(bundle, env)
    assert (bundle / f"venv/{SITE}/vllm-0.1+empty.dist-info").is_dir(), result.stderr
    assert lock.find("vllm").file == "vllm-0.1.tar.gz"
    assert (bundle / "venv/bin/vllm").exists()
    assert "--wheel" in succeeds(result).stderr


def test_a_lock_may_pin_the_official_wheel_for_the_deviceless_vllm(build, env, mirror):
    bundle = build(**TENSTORRENT)
    sdist, path = read_lock(bundle / "bundle.lock").find("vllm"), bundle / "bundle.lock"
    (wheel,) = mirror.root.glob("simple/vllm/*.whl")
    path.write_text(
        path.read_text().replace(sdist.file, wheel.name).replace(sdist.sha256, sha256_file(wheel))
    )
    succeeds(install(bundle, env))
    assert (bundle / f"venv/{SITE}/vllm-0.1+empty.dist-info").is_dir()
    assert [path.name for path in (bundle / f"venv/{SITE}/vllm").rglob("*.[ps][yo]")] == ["__init__.py"]


def test_a_request_alone_gives_torch_from_the_index_and_a_whole_compiler(build, env, mirror, tmp_path):
    bundle = build()
    mirror.add_wheel("numba", "1.0")
    mirror.add_wheel("torch", "2.0", requires=["nvidia-cudnn"])
    mirror.add_wheel("nvidia-cudnn", "1.0", tag="py3-none-manylinux2014_x86_64")
    lock = read_lock(bundle / "bundle.lock")
    request = replace(lock.request, conda=(f"python {PYTHON}.*", "gcc"), vllm="vllm==0.1", excludes=())
    with in_child(partial(update_lock, Store(tmp_path / "store"), request, None, ()), env=env) as pinned:
        (bundle / "bundle.lock").write_bytes(pinned().to_bytes())
    succeeds(install(bundle, env))
    kept = ["include/stdio.h", "lib/gcc/libgcc.a", "x86_64-conda-linux-gnu/sysroot/lib/crt1.o"]
    kept += [
        f"{SITE}/{name}" for name in ("torch.py", "nvidia_cudnn.py", "vllm/_C.abi3.so", "vllm-0.1.dist-info")
    ]
    assert [name for name in kept if not (bundle / "venv" / name).exists()] == []


def test_a_changed_lock_touches_only_the_packages_that_differ(build, env, mirror, tmp_path):
    mirror.add_wheel("extra", "1.0", {"extra.py": "", "tool/part1.py": "NUMBER = 'extra'"})
    mirror.add_wheel("other", "1.0")
    bundle = build("--install")
    before = {name: (bundle / name).stat().st_ino for name in (TOOL, "venv/lib/libgcc.so")}
    shutil.rmtree(tmp_path / "store/packages")
    said = succeeds(install(build(packages='requirements = ["extra"]'), env)).stderr
    assert re.findall(r"Fetching \d.*", said) == ["Fetching 1 Python packages"]
    assert before == {name: (bundle / name).stat().st_ino for name in before}

    # The file that the two packages share goes to the one that is left.
    succeeds(install(build(packages='requirements = ["other"]'), env))
    assert (bundle / f"venv/{SITE}/tool/part1.py").read_text() == "NUMBER = 1\n"
    assert not (bundle / f"venv/{SITE}/extra.py").exists()
    assert not (bundle / ".saved").exists()
    succeeds(ttbundle("verify", bundle, env=env))


def test_damage_that_keeps_a_files_size_and_time_is_not_carried_into_the_next_environment(build, env, mirror):
    mirror.add_wheel("other", "1.0")
    bundle = build("--install")
    flip(bundle / TOOL)
    damaged = (bundle / TOOL).read_bytes()
    succeeds(install(build(packages='requirements = ["other"]'), env))
    assert saved_in(bundle) == {TOOL: damaged}
    succeeds(ttbundle("verify", bundle, env=env))


def test_an_edit_that_keeps_size_and_time_is_saved_though_the_file_has_another_link(build, env, tmp_path):
    bundle = build("--install")
    os.link(bundle / TOOL, tmp_path / "link")
    times = (bundle / TOOL).stat()
    edit_in_place(bundle / TOOL, "original", "modified")
    os.utime(bundle / TOOL, ns=(times.st_atime_ns, times.st_mtime_ns))
    succeeds(install(build("--wheel", make_wheel(tmp_path, "mine", "1.0")), env))
    assert (list(saved_in(bundle)), tool_says(bundle)) == ([TOOL], "original")


def test_a_first_start_borrows_its_downloads_and_the_store_then_takes_copies(build, env):
    bundle = build()
    succeeds(install(bundle, env, "--bytecode=later", "--no-check"))
    assert (bundle / TOOL).stat().st_nlink == 2
    succeeds(install(bundle, env, "--bytecode=only"))
    edit_in_place(bundle / TOOL, "original", "modified")
    assert "Fetching" not in succeeds(install(other := build(folder="other"), env)).stderr
    assert tool_says(other) == "original"


def test_a_file_written_into_the_environment_just_before_it_is_replaced_is_saved(build, env, mirror):
    mirror.add_wheel("other", "1.0")
    build("--install")
    bundle = build(packages='requirements = ["other"]')
    files = bundle / ".ttbundle/ttbundle/runtime/base/files.py"
    late = "swap_in = lambda new, old, swap=swap_in: ((old / 'late').write_text('mine'), swap(new, old))"
    put(files, f"{files.read_text()}\n{late}\n")
    succeeds(install(bundle, env))
    assert saved_in(bundle) == {"venv/late": b"mine"}


def digest(bundle, env):
    return json.loads(succeeds(ttbundle("verify", bundle, "--json", env=env)).stdout)["digest"]


def test_importing_a_wheel_that_ships_stale_bytecode_changes_nothing(build, env, mirror):
    stale = f"shipped/__pycache__/__init__.{sys.implementation.cache_tag}.pyc"
    mirror.add_wheel("shipped", "1.0", {"shipped/__init__.py": "", stale: "stale"})
    bundle = build("--install", packages='requirements = ["shipped"]')
    before = digest(bundle, env)
    succeeds(
        run(bundle / "venv/bin/python", "-c", "import shipped", env=env | {"PYTHONDONTWRITEBYTECODE": ""})
    )
    assert digest(bundle, env) == before


def test_bytecode_left_for_later_is_finished_beside_the_server_and_changes_no_digest(build, env):
    bundle = build()
    succeeds(install(bundle, env, "--bytecode=later"))
    compiled = bundle / f"venv/{SITE}/tool/__pycache__"
    assert not compiled.exists()
    before = digest(bundle, env)
    edit_in_place(bundle / TOOL, "original", "modified")
    succeeds(run(bundle / "run.sh", "--detach", "--port", "0", env=env))
    try:
        deadline = time.monotonic() + 120
        while (bundle / "venv" / UNCOMPILED).exists() and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        succeeds(run(bundle / "run.sh", "--stop", env=env))
    assert len(list(compiled.iterdir())) == 51
    assert tool_says(build("--install", folder="other")) == "original"
    assert digest(bundle.with_name("other"), env) == before
    succeeds(ttbundle("verify", bundle, "--repair", env=env))
    assert (tool_says(bundle), digest(bundle, env)) == ("original", before)


def test_pack_finishes_the_bytecode_that_was_left_for_later(build, env, tmp_path):
    bundle = build()
    succeeds(install(bundle, env, "--bytecode=later"))
    before = digest(bundle, env)
    succeeds(ttbundle("pack", bundle, "--weights", "-o", tmp_path / "a.tar.zst", env=env))
    succeeds(ttbundle("unpack", tmp_path / "a.tar.zst", "-o", tmp_path / "other", env=env))
    assert len(list(tmp_path.glob(f"other/venv/{SITE}/tool/__pycache__/*"))) == 51
    assert digest(tmp_path / "other", env) == before


def test_a_changed_python_is_installed_and_served_by_a_launcher_that_ran_on_the_old_one(build, env):
    bundle = build()
    put(bundle / "venv/.ttbundle/installed.json", "{}")
    (bundle / "venv/bin").mkdir()
    shutil.copy(Path(sys.executable).resolve(), bundle / "venv/bin/python")
    (bundle / "venv/lib").symlink_to(Path(sysconfig.get_path("stdlib")).parent)
    succeeds(run(bundle / "run.sh", "--detach", "--port", "0", env=env))
    succeeds(run(bundle / "run.sh", "--stop", env=env))


def test_the_bundles_own_python_is_used_where_the_hosts_is_too_old(build, env, tmp_path):
    bundle = build("--install")
    claim = "import runpy, sys; sys.version_info = (3, 9); del sys.argv[:4]; "
    claim += "runpy.run_path(sys.argv[0], None, '__main__')"
    old = f'#!/bin/sh\nexec "{sys.executable}" -c "{claim}" "$@"\n'
    put(tmp_path / "bin/python3", old).chmod(0o755)
    env = env | {"PATH": f"{tmp_path / 'bin'}:{env['PATH']}"}
    assert "up to date" in succeeds(install(bundle, env)).stderr
    (bundle / "venv").rename(tmp_path / "elsewhere")
    succeeds(run(bundle / "run.sh", "--print", env=env | {"VENV": str(tmp_path / "elsewhere")}))
    assert "needs Python 3.10" in install(bundle, env).stderr


@pytest.mark.skipif(not shutil.which("g++"), reason="this host has no C++ compiler")
def test_the_hosts_compiler_finds_the_bundles_headers_under_no_enforce_eager(build, env):
    bundle = build("--install")
    plan = json.loads(succeeds(run(bundle / "run.sh", "--print-json", "--no-enforce-eager", env=env)).stdout)
    source = put(bundle.with_name("kernel.cpp"), "#include <Python.h>\n")
    assert f"{bundle}/venv/include/Python.h" in succeeds(run("g++", "-E", source, env=plan["env"])).stdout


def test_an_older_glibc_is_refused():
    lock = read_lock(CATALOG / "smollm2.lock")
    with pytest.raises(Failure, match=r"needs Linux on x86_64 with glibc 2\.99"):
        require_platform(replace(lock, request=replace(lock.request, glibc="2.99")))


def test_pruning_the_store_leaves_bundles_and_other_files_alone(build, env, tmp_path):
    bundle = build("--install")
    (tmp_path / "store/mine.txt").write_text("mine")
    assert json.loads(ttbundle("cache", "prune", "--json", env=env).stdout)["packages"] == 0
    assert json.loads(ttbundle("cache", "prune", "--all", "--json", env=env).stdout)["packages"] == 11
    assert json.loads(ttbundle("cache", "info", "--json", env=env).stdout)["bytes"] == 0
    assert (tmp_path / "store/mine.txt").exists()
    assert tool_says(bundle) == "original"


def test_a_restart_installs_beside_the_packages_that_a_rollback_needs(build, env, tmp_path):
    def run_sh(*args):
        status = json.loads(succeeds(run(bundle / "run.sh", "--json", *args, env=env)).stdout)
        return [path.name for path in Path(status["venv"], SITE).glob("mine-*")], Path(status["venv"]).name

    bundle = build("--install", "--wheel", make_wheel(tmp_path, "mine", "1.0"))
    first = run_sh("--detach", "--port", "0")
    try:
        build("--wheel", make_wheel(tmp_path, "mine", "2.0"))
        checkout = put(bundle / "venv" / SITE / "checkout.pth", str(tmp_path))
        assert run_sh("--restart") == (["mine-2.0.dist-info"], ".venv.1")
        checkout.unlink()
        (bundle / ".venv.1" / SITE / checkout.name).unlink()  # It was carried over.
        succeeds(ttbundle("verify", bundle, env=env))
        assert run_sh("--rollback") == first == (["mine-1.0.dist-info"], "venv")
    finally:
        succeeds(run(bundle / "run.sh", "--stop", env=env))
    put(bundle / ".venv.1" / SITE / "notes.txt", "mine")
    succeeds(install(bundle, env))
    succeeds(ttbundle("caches", bundle, "--prune", env=env))
    assert [path.relative_to(bundle).parts[0] for path in bundle.glob(f"*/{SITE}/mine-2*")] == ["venv"]
    assert [path.read_text() for path in (bundle / ".saved").rglob("*.txt")] == ["mine"]
