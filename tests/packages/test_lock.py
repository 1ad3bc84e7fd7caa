import json

import pytest
from support.bundles import offline_env, run, succeeds, ttbundle, write_spec
from support.hub import tiny_model
from support.mirror import PYTHON, SITE, make_wheel, tiny_spec

from ttbundle.recipe.locking import request_of
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec


def test_a_lock_holds_hashes_and_no_address_and_each_package_once(lock, mirror, tmp_path):
    locked = lock()
    assert "127.0.0.1" not in (tmp_path / "spec/tiny.lock").read_text()
    layers = {each.distribution: each.origin for each in locked.packages if each.distribution}
    assert layers == {"torch": "conda", "torchvision": "conda"} | dict.fromkeys(
        ["numpy", "tool", "vllm"], "index"
    )
    assert not [path for path in mirror.requests if "/simple/torch" in path or "triton" in path]


def test_wheels_are_chosen_for_the_targets_platform(lock, mirror):
    for tag in (
        "manylinux_2_17_x86_64",
        "manylinux_2_28_x86_64",
        "manylinux_2_35_x86_64",
        "macosx_11_0_arm64",
    ):
        mirror.add_wheel("native", "1.0", tag=f"py3-none-{tag}")
    assert "manylinux_2_28" in lock(packages='requirements = ["native"]').find("native").file


def test_locking_again_changes_only_what_the_spec_changed_unless_asked(lock, mirror):
    first = lock()
    mirror.add_wheel("tool", "2.0")
    mirror.add_wheel("extra", "1.0")
    mirror.requests.clear()
    assert lock() == first
    assert mirror.requests == []
    second = lock(packages='requirements = ["extra"]')
    assert {each.name for each in set(second.packages) ^ set(first.packages)} == {"extra"}
    assert set(lock().packages) == set(first.packages)
    assert lock("--upgrade").find("tool").version == "2.0"


def test_a_requirement_against_the_conda_layer_is_refused(env, mirror, tmp_path):
    mirror.add_wheel("picky", "1.0", requires=["torch>=3"])
    result = ttbundle("lock", tiny_spec(tmp_path / "spec", 'requirements = ["picky"]'), env=env)
    assert result.returncode == 2
    assert "torch>=3" in result.stderr


def test_no_index_is_asked_for_the_names_that_come_only_as_wheels(build, mirror, tmp_path):
    build("--wheel", make_wheel(tmp_path, "mine", "1.0", requires=["vllm-tt-plugin", "tt_metal_models"]))
    assert not [path for path in mirror.requests if "tt" in path]


def test_a_branch_is_pinned_until_an_upgrade(env, hub, tmp_path):
    first = hub.add("org/model", tiny_model())
    spec = write_spec(tmp_path, 'name = "m"\n[weights]\nrepo = "org/model"\n[target]\nkind = "cpu"', "m.toml")
    succeeds(ttbundle("lock", spec, env=env))
    hub.add("org/model", tiny_model(fill=2))
    succeeds(ttbundle("lock", spec, env=env))
    succeeds(ttbundle("build", spec, env=offline_env(), cwd=tmp_path))
    assert first in (tmp_path / "m/bundle.toml").read_text()


def test_a_given_wheel_replaces_its_package_brings_its_needs_and_outlives_rebuilds(build, mirror, tmp_path):
    mirror.add_wheel("extra", "1.0")
    wheel = make_wheel(tmp_path, "tool", "0.5", requires=["extra"])
    bundle = build("--wheel", wheel)
    locked = read_lock(bundle / "bundle.lock")
    assert (locked.find("tool").origin, locked.find("extra").version) == ("local", "1.0")
    wheel.unlink()
    mirror.requests.clear()
    assert read_lock(build() / "bundle.lock") == locked
    assert mirror.requests == []
    assert read_lock(build("--upgrade") / "bundle.lock").find("tool").origin == "index"
    assert not (bundle / "wheels").exists()


@pytest.mark.parametrize(
    ("name", "tag", "said"),
    [
        ("mine", "cp27-cp27m-win32", f"will not run on Python {PYTHON}"),
        ("torch", "py3-none-any", "packages.torch"),
    ],
)
def test_a_wheel_that_cannot_serve_is_refused_and_nothing_is_made(env, tmp_path, name, tag, said):
    wheel = make_wheel(tmp_path, name, "1.0", tag=tag)
    result = ttbundle("build", tiny_spec(tmp_path / "spec"), "--wheel", wheel, env=env, cwd=tmp_path)
    assert (result.returncode, said in result.stderr) == (2, True)
    assert not (tmp_path / "tiny").exists()


def test_a_hub_source_is_pinned_by_the_first_install_that_reaches_it(build, env, hub, mirror, tmp_path):
    wheels = '[packages.wheels]\nmine = "hf://org/bundle/wheels"'
    bundle = build(rest=wheels)
    assert list(read_lock(bundle / "bundle.lock").unpinned) == ["mine"]
    refused = run(bundle / "install.sh", env=env)
    assert "hf://org/bundle/wheels" in refused.stderr
    assert "--wheel mine-*.whl" in refused.stderr

    mirror.add_wheel("extra", "1.0")
    wheel = make_wheel(tmp_path, "mine", "1.0", requires=["extra"])
    commit = hub.add("org/bundle", {f"wheels/{wheel.name}": wheel.read_bytes()})
    succeeds(run(bundle / "install.sh", env=env))
    pinned = read_lock(bundle / "bundle.lock")
    assert pinned.find("mine").file == f"org/bundle@{commit}/wheels/{wheel.name}"
    assert (bundle / f"venv/{SITE}/extra.py").exists()

    hub.add("org/bundle", {"wheels/mine-2.0-py3-none-any.whl": b""})
    mirror.add_wheel("extra", "2.0")
    assert read_lock(build(rest=wheels) / "bundle.lock") == pinned
    assert not (bundle / ".saved").exists()
    assert read_lock(build("--upgrade", rest=wheels) / "bundle.lock").unpinned


def test_a_given_wheel_skips_its_hub_source(build, env, hub, tmp_path):
    wheel = make_wheel(tmp_path, "mine", "1.0")
    build("--wheel", wheel, "--install", rest='[packages.wheels]\nmine = "hf://org/bundle/wheels"')
    assert hub.requests == []


def test_the_install_of_qwen36_names_the_source_out_of_reach_and_the_way_around(installer_tools, tmp_path):
    succeeds(ttbundle("build", "qwen36", cwd=tmp_path, env=offline_env()))
    result = run(tmp_path / "qwen36/install.sh", env=offline_env())
    assert result.returncode == 8
    assert "hf://episod/qwen3.8-27b-dflash2-p300/wheels" in result.stderr
    assert "--wheel ttnn-*.whl" in result.stderr


@pytest.mark.parametrize("name", catalog())
def test_each_catalog_lock_is_current_and_has_cuda_only_for_that_target(name):
    locked = read_lock(catalog()[name].with_suffix(".lock"))
    assert locked.request == request_of(load_spec(name).spec)
    cuda = [each for each in locked.packages if any(w in each.file for w in ("nvidia", "cuda", "triton"))]
    assert bool(cuda) == (load_spec(name).spec.target.kind == "cuda")


def test_locking_a_catalog_name_makes_a_working_copy_here(tmp_path):
    locked = json.loads(
        succeeds(ttbundle("lock", "smollm2-tt", "--json", cwd=tmp_path, env=offline_env())).stdout
    )
    assert locked["lock"] == str(tmp_path / "smollm2-tt.lock")
    succeeds(ttbundle("build", "smollm2-tt.toml", cwd=tmp_path, env=offline_env()))
    assert list((tmp_path / "smollm2-tt/vllm_models/smollm2-tt").glob("*.py"))
