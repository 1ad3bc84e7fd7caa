"""What an author installs by hand, with the real uv."""

import re
import sys

import pytest
from support.bundles import run, succeeds, ttbundle
from support.hub import tiny_model
from support.mirror import SITE, make_wheel
from support.small import put, saved_in

_BACKEND = """\
import shutil
def build_editable(folder, *_, **__):
    return shutil.copy({wheel!r}, folder).rpartition("/")[2]
"""


def install_by_hand(bundle, *what):
    uv = [sys.executable, "-m", "uv", "pip", "install", "--no-index", "--no-cache", "--no-deps"]
    succeeds(run(*uv, "--python", sys.executable, "--prefix", bundle / "venv", *what))


@pytest.fixture
def developed(build, tmp_path):
    """A bundle with a package that its lock lacks, and a checkout in place of its package `tool`."""
    bundle, checkout = build("--install"), tmp_path / "checkout"
    wheel = make_wheel(tmp_path, "tool", "1.0", {"tool.pth": f"{checkout}\n"})
    put(checkout / "backend.py", _BACKEND.format(wheel=str(wheel)))
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    put(checkout / "pyproject.toml", system)
    install_by_hand(bundle, "-e", checkout, make_wheel(tmp_path, "checker", "2.0"))
    assert not (bundle / f"venv/{SITE}/tool").exists()
    return bundle


def test_additions_survive_an_install_until_the_lock_changes_that_very_package(developed, build, mirror):
    site = developed / "venv" / SITE
    mirror.add_wheel("extra", "1.0")
    build("--install", packages='requirements = ["extra"]')
    assert [(site / name).exists() for name in ("extra.py", "checker.py", "tool.pth", "tool")] == [1, 1, 1, 0]
    assert not [name for name in saved_in(developed) if SITE in name]

    mirror.add_wheel("tool", "2.0")
    mirror.add_wheel("checker", "3.0")
    build("--install", packages='requirements = ["tool>=2", "checker"]')
    assert "3.0" in (site / "checker.py").read_text()
    assert not (site / "tool.pth").exists()
    assert {"tool.pth", "checker.py"} <= {name.rpartition("/")[2] for name in saved_in(developed)}


def test_additions_are_never_shipped_unnoticed(developed, env, hub, tmp_path):
    packed = ttbundle("pack", developed, "-o", tmp_path / "a.tar.zst", env=env)
    assert (packed.returncode, "checker" in packed.stderr) == (1, True)
    hub.add("org/model", tiny_model())
    spec = tmp_path / "spec/tiny.toml"
    spec.write_text(spec.read_text().replace('path = "model"', 'repo = "org/model"'))
    succeeds(ttbundle("build", spec, "-o", developed, env=env))
    pushed = succeeds(ttbundle("push", developed, "org/b", env=env | hub.env(tmp_path / "hf", login=True)))
    assert "by hand: checker, tool" in pushed.stderr

    exported = succeeds(ttbundle("export", "container", developed, env=env))
    assert "checker was added" in exported.stderr
    check = re.search(r"^RUN cd /opt/bundle/venv && (.*)", exported.stdout, re.MULTILINE)[1]
    refused = run("sh", "-c", check, cwd=developed / "venv")
    assert (refused.returncode, "was added by hand" in refused.stderr) == (1, True)
    succeeds(ttbundle("verify", "--repair", developed, env=env))
    succeeds(run("sh", "-c", check, cwd=developed / "venv"))
    succeeds(ttbundle("pack", developed, "-o", tmp_path / "a.tar.zst", env=env))
