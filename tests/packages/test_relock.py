"""Which pins contain when a spec, its lock, its wheels or its bundle change."""

import json

import pytest
from support.bundles import free_port, offline_env, run, succeeds, ttbundle, write_spec
from support.hub import tiny_model
from support.mirror import SITE, make_wheel, tiny_spec

from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.spec.catalog import catalog

FROM_HUB = '[packages.wheels]\nmine = "hf://org/bundle/wheels"'
ADAPTER = '[adapter]\narch = "LlamaForCausalLM"\nmain_class = "mine:Model"'
STALE = "pinned what the spec's lock does not"


def publish(hub, wheel):
    return hub.add("org/bundle", {f"wheels/{wheel.name}": wheel.read_bytes()})


def test_undoing_a_change_to_the_spec_brings_back_exactly_its_lock(lock, build, mirror):
    locked = lock()
    mirror.add_wheel("tool", "2.0")
    assert (
        read_lock(build(packages='requirements = ["tool>=2"]') / "bundle.lock").find("tool").version == "2.0"
    )
    mirror.requests.clear()
    assert read_lock(build() / "bundle.lock") == locked
    assert mirror.requests == []


def test_a_local_wheel_that_changes_is_named_as_unlocked_and_one_that_goes_takes_its_needs(
    lock, env, mirror, tmp_path
):
    mirror.add_wheel("extra", "1.0")
    rest, spec = '[packages.wheels]\nmine = "wheels"', tmp_path / "spec/tiny.toml"
    make_wheel(tmp_path / "spec/wheels", "mine", "1.0", requires=["extra"])
    first = lock(rest=rest)
    assert STALE not in succeeds(ttbundle("build", spec, env=env, cwd=tmp_path)).stderr
    wheel = make_wheel(tmp_path / "spec/wheels", "mine", "1.0", {"mine.py": "new"}, ["extra"])
    assert STALE in succeeds(ttbundle("build", spec, env=env, cwd=tmp_path)).stderr
    assert (tmp_path / "tiny/wheels" / wheel.name).read_bytes() == wheel.read_bytes()
    assert {each.name for each in set(first.packages) ^ set(lock().packages)} == {"mine", "extra"}


def test_a_new_wheel_must_meet_what_the_other_wheels_need_of_it(build, env, tmp_path):
    user = make_wheel(tmp_path, "user", "1.0", requires=["base==1.0"])
    bundle = build("--wheel", user, "--wheel", make_wheel(tmp_path, "base", "1.0"))
    newer = make_wheel(tmp_path, "base", "2.0")
    result = ttbundle("build", tmp_path / "spec/tiny.toml", "-o", bundle, "--wheel", newer, env=env)
    assert (result.returncode, "base==1.0" in result.stderr) == (2, True)


def test_what_a_wheel_brought_keeps_its_version_when_the_specs_lock_changes(lock, build, mirror, tmp_path):
    mirror.add_wheel("extra", "1.0")
    lock()
    build("--wheel", make_wheel(tmp_path, "mine", "1.0", requires=["extra"]))
    for name in ("extra", "tool"):
        mirror.add_wheel(name, "2.0")
    lock("--upgrade")
    rebuilt = read_lock(build() / "bundle.lock")
    assert (rebuilt.find("tool").version, rebuilt.find("extra").version) == ("2.0", "1.0")


def test_vllms_own_cpu_wheel_takes_the_place_of_the_community_build(build, tmp_path):
    files = {"vllm/__init__.py": (build("--install") / f"venv/{SITE}/vllm/__init__.py").read_text() + "# own"}
    wheel = make_wheel(
        tmp_path, "vllm", "0.2+cpu", files, ["torch==2.0+cpu"], "cp38-abi3-manylinux_2_34_x86_64"
    )
    bundle = build("--wheel", wheel, "--install")
    assert (bundle / f"venv/{SITE}/vllm/__init__.py").read_text().endswith("# own")
    assert "vllm==0.2+cpu" in (bundle / "README.md").read_text()
    assert read_lock(bundle / "bundle.lock").request.glibc == "2.34"
    assert read_lock(build("--upgrade") / "bundle.lock").request.glibc == "2.31"


def test_cuda_comes_only_when_the_spec_names_it(lock, env, mirror, tmp_path):
    mirror.add_wheel("nvidia-cublas", "12.0", tag="py3-none-manylinux_2_17_x86_64")
    mirror.add_wheel("fast", "1.0", requires=["nvidia-cublas"])
    result = ttbundle("lock", tiny_spec(tmp_path / "spec", 'requirements = ["fast"]'), env=env)
    assert (result.returncode, "this target cannot use: nvidia-cublas" in result.stderr) == (2, True)
    assert lock(packages='requirements = ["fast", "nvidia-cublas"]').find("nvidia-cublas")


def test_a_given_wheel_is_never_dropped_unasked(tmp_path):
    def build(text, *args):
        spec = write_spec(tmp_path, f'extends = "smollm2"\n{text}')
        return ttbundle("build", spec, *args, env=offline_env(), cwd=tmp_path)

    wheel = make_wheel(tmp_path, "mine", "1.0", tag="cp312-cp312-linux_x86_64")
    succeeds(build("", "--wheel", wheel))
    for change in ('packages.python = "3.13"', 'target = { kind = "tenstorrent", mesh = "N150" }'):
        assert "was for another target or Python" in build(change).stderr
    (tmp_path / "smollm2/bundle.lock").write_text("<<<<<<< HEAD")
    assert "which wheels came by --wheel" in build("").stderr
    succeeds(build("", "--upgrade", "--wheel", tmp_path / "smollm2/wheels" / wheel.name))
    assert (tmp_path / "smollm2/wheels" / wheel.name).read_bytes() == wheel.read_bytes()


def test_a_child_on_another_target_starts_from_that_targets_lock(tmp_path):
    spec = write_spec(
        tmp_path, f'extends = "smollm2"\n[target]\nkind = "tenstorrent"\nmesh = "N150"\n{ADAPTER}'
    )
    succeeds(ttbundle("build", spec, env=offline_env(), cwd=tmp_path))
    expected = read_lock(catalog()["smollm2-tt"].with_suffix(".lock"))
    assert read_lock(tmp_path / "smollm2/bundle.lock") == expected


def test_a_hub_source_out_of_reach_stays_unpinned_but_never_costs_a_pin(lock, env, hub, tmp_path):
    spec, away = (
        tiny_spec(tmp_path / "spec", rest=FROM_HUB),
        {**env, "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"},
    )
    assert "cannot get mine from hf://org/bundle/wheels" in succeeds(ttbundle("lock", spec, env=away)).stderr
    assert ttbundle("lock", spec, env=env).returncode == 1  # The Hub answers that there is no such repo.
    publish(hub, make_wheel(tmp_path, "mine", "1.0"))
    pinned = lock(rest=FROM_HUB)
    publish(hub, make_wheel(tmp_path, "mine", "2.0"))
    succeeds(ttbundle("lock", spec, env=away))
    assert ttbundle("lock", spec, "--upgrade", env=away).returncode == 8
    assert read_lock(spec.with_suffix(".lock")) == pinned
    assert lock("--upgrade", rest=FROM_HUB).find("mine").version == "2.0"


def test_building_a_bundle_from_itself_loses_no_pin(env, hub, mirror, tmp_path):
    hub.add("org/model", tiny_model())
    mirror.add_wheel("extra", "1.0")
    publish(hub, make_wheel(tmp_path, "mine", "1.0", requires=["extra"]))
    spec = tiny_spec(tmp_path / "spec", rest=FROM_HUB)
    spec.write_text(spec.read_text().replace('path = "model"', 'repo = "org/model"'))
    bundle = tmp_path / "elsewhere"
    succeeds(ttbundle("build", spec, "-o", bundle, env=env))
    succeeds(run(bundle / "install.sh", env=env))
    hub.add("org/model", tiny_model(fill=2))
    mirror.add_wheel("extra", "2.0")
    for source in ([bundle], [bundle / "bundle.toml"], [spec, "-o", bundle]):
        report = json.loads(succeeds(ttbundle("build", *source, "--json", env=env, cwd=tmp_path)).stdout)
        assert (report["bundle"], report["written"]) == (str(bundle), [])


@pytest.mark.parametrize("source", ["smollm2/bundle.toml", "./smollm2"])
def test_lock_leaves_a_bundles_own_lock_alone(tmp_path, source):
    succeeds(ttbundle("build", "smollm2", cwd=tmp_path, env=offline_env()))
    result = ttbundle("lock", source, cwd=tmp_path, env=offline_env())
    assert (result.returncode, "only `build` changes it" in result.stderr) == (2, True)
