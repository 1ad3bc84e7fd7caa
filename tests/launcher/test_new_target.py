"""A new target is one module and its entry in the table. These tests add one to a copy of the tool."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support.bundles import succeeds
from support.small import put

import ttbundle
from ttbundle.runtime.targets.stack import Stack
from ttbundle.spec.catalog import CATALOG

MODULE = """\
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.cpu import Cpu
from ttbundle.runtime.targets.interface import *


class Widget(Target):
    kind = suffix = "widget"
    stack = Cpu.stack
    spec_keys = {"widgets": SpecKey(int, "How many.", default=1)}
    options = (TargetOption("--firmware", "use this firmware", takes_file=True),)
    owned_variables = {"WIDGETS": "set target.widgets"}

    def describe(self, profile):
        count = profile.hardware.get("widgets", 1)
        return HardwareSummary(f"{count} widgets", count)

    def resolve(self, launch, options):
        return options.get("--firmware", "stock")

    def plan(self, launch):
        env = {"WIDGETS": str(self.describe(launch.profile).devices), "FIRMWARE": launch.settings}
        return TargetPlan(env=env, library_path=["/driver"])

    def check(self, launch):
        return [Finding.failed("widgets", NoDevices(f"no widget takes {launch.settings}"))]

    def deploy_requirements(self, launch):
        limits = {"example.com/widget": self.describe(launch.profile).devices}
        return DeployRequirements(["widget"], ["widget", "widget-ctl"], ["--widgets all"], limits=limits)
"""
SPEC = """\
extends = "smollm2"
name = "w"
target = { kind = "widget", widgets = 2 }
profiles.wide.target.widgets = 4
"""


@pytest.fixture
def tool(scene):
    """The scene, where `ttbundle` is a copy that knows the target, and w.toml is locked for it."""
    copy = shutil.copytree(Path(ttbundle.__file__).parent, scene / "ttbundle")
    (copy / "bundles").symlink_to(CATALOG)
    put(copy / "runtime/targets/widget.py", MODULE)
    table = copy / "runtime/targets/__init__.py"
    text = table.read_text().replace("        Cpu(),\n", "        Cpu(),\n        Widget(),\n")
    table.write_text(text.replace("\nTARGETS", "\nfrom .widget import Widget\nTARGETS", 1))
    put(scene / "w.toml", SPEC)
    lock = json.loads((CATALOG / "smollm2.lock").read_text())
    put(scene / "w.lock", json.dumps(lock | {"target": "widget"}))
    return scene


def test_its_keys_options_and_checks_reach_the_launcher_and_doctor(tool):
    tool.must("build", "w.toml")
    printed = succeeds(tool.run_sh("w", "--print-json", "--profile", "wide", "--firmware", "new.bin"))
    env = json.loads(printed.stdout)["env"]
    assert (env["WIDGETS"], env["FIRMWARE"]) == ("4", str(tool / "new.bin"))
    assert env["LD_LIBRARY_PATH"] == f"{tool / 'w/venv/lib'}:/driver"
    assert "| 2 widgets |" in (tool / "w/README.md").read_text()
    assert "does not take --mock-mesh" in tool.run_sh("w", "--mock-mesh").stderr
    assert "set target.widgets" in tool.run_sh("w", "--env", "WIDGETS=9").stderr
    assert tool.run_sh("w").returncode == 3
    assert f"no widget takes {tool / 'a.bin'}" in tool.ttbundle("doctor", "--firmware", "a.bin", "w").stdout


def test_the_exports_hand_over_its_devices(tool):
    tool.must("build", "w.toml")
    unit = tool.must("export", "systemd", "w", "--user", "me").stdout
    assert "DeviceAllow=char-widget rw\nDeviceAllow=char-widget-ctl rw\n" in unit
    assert "--widgets all --shm-size 1g" in tool.must("export", "container", "w").stdout
    replicas, _ = yaml.safe_load_all(tool.must("export", "kubernetes", "w", "--image", "w").stdout)
    (server,) = replicas["spec"]["template"]["spec"]["containers"]
    assert server["resources"]["limits"] == {"example.com/widget": 2}


def test_each_target_refuses_the_keys_of_another(tool):
    put(tool / "a.toml", 'extends = "w.toml"\ntarget.mesh = "N150"\n')
    assert 'mesh applies only with target.kind = "tenstorrent"' in tool.ttbundle("check", "a.toml").stderr
    put(tool / "b.toml", 'extends = "smollm2"\ntarget.widgets = 2\n')
    assert 'widgets applies only with target.kind = "widget"' in tool.ttbundle("check", "b.toml").stderr


def test_a_stack_can_take_torch_from_the_index_and_a_compiler_from_conda():
    stack = Stack("2.28", "vllm", "0.32.0", conda=("gcc",), conda_torch=None, excludes=())
    request = stack.request(
        "widget", python="3.12", vllm=None, torch="2.13.0", requirements=(), hub_wheels={}
    )
    assert "gcc" in request.conda
    assert not [name for name in request.conda if "torch" in name]
    assert request.overrides == ("torch==2.13.0",)
