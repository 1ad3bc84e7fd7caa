import itertools
import os
import shutil
import sys
import tempfile
from dataclasses import replace

import pytest
from support.bundles import run, succeeds, ttbundle
from support.cards import Cards, put

from ttbundle.recipe.render import launcher_files
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.records import write_record
from ttbundle.runtime.bundle import LOCK, PLAN, STAMP, open_bundle
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request
from ttbundle.spec.load import load_spec
from ttbundle.spec.resolve import to_plan

SFPI_VERSION = "sfpi_repo='https://example.invalid/sfpi'\nsfpi_version='7.89.0'\n"


@pytest.fixture
def environ(tmp_path):
    """A caller's environment, on a host with no card. A private directory's path must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        yield {"TTBUNDLE_RUNTIME_DIR": runtime, "TTBUNDLE_HOST_ROOT": str(tmp_path / "host")}


@pytest.fixture
def cards(tmp_path):
    """Gives that host two P300 boards."""
    return Cards(tmp_path / "host", "p300c", "p300c").with_sfpi("7.89.0")


@pytest.fixture(scope="session")
def moved(tmp_path_factory, plugin_wheel):
    """smollm2-tt with the plugin and its weights, moved to a path with a space."""
    folder = tmp_path_factory.mktemp("smollm2-tt")
    built = ttbundle("build", "smollm2-tt", "--wheel", plugin_wheel, "--install", "-o", folder / "built")
    assert built.returncode == 0, built.stderr
    succeeds(run(folder / "built/prepare_model_dir.py"))
    yield (folder / "built").rename(folder / "my model")
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def installed(request):
    """One install serves all these tests: the one with the plugin, where its wheel is at hand."""
    return request.getfixturevalue("moved" if os.environ.get("TTBUNDLE_TEST_PLUGIN_WHEEL") else "tt_bundle")


@pytest.fixture
def make_bundle(tmp_path):
    """qwen36, changed by some TOML, around a few files that stand for ttnn and the model's package."""
    numbers = itertools.count()

    def make(
        toml="",
        *,
        at=None,
        installed=True,
        ttnn="a",
        plugin=True,
        packages=(),
        requirements=(),
        launcher=False,
        **plan,
    ):
        root = tmp_path / (at or f"bundle{next(numbers)}")
        spec = put(tmp_path / "spec.toml", f'extends = "qwen36"\nname = "qwen36"\n{toml}')
        names = ["ttnn", *["vllm-tt-plugin"] * plugin]
        lock = Lock(
            Request("3.12", "2.34", (), "vllm==0.26.0", True, requirements),
            [*(Package(name, "0", "local", f"{name}.whl", ttnn * 64) for name in names), *packages],
        )
        write_atomic(root / PLAN, replace(to_plan(load_spec(str(spec)).spec, {}), **plan).to_bytes())
        write_atomic(root / LOCK, lock.to_bytes())
        for name, source in launcher_files().items() if launcher else ():
            write_atomic(root / name, source.read_bytes())
        bundle = open_bundle(root, {})
        if installed:
            for name in (
                "ttnn/__init__.py",
                "ttnn/build/lib/_ttnncpp.so",
                "ttnn/runtime/hw/a",
                "models/a.py",
            ):
                put(bundle.site_packages / name, "raise SystemExit('imported')\n")
            put(bundle.site_packages / "ttnn/tt_metal/sfpi-version", SFPI_VERSION)
            write_record(bundle.venv / STAMP, 1, lock=lock.digest)
            put(bundle.python, f'#!/bin/sh\nexec "{sys.executable}" "$@"\n').chmod(0o755)
        return bundle

    return make
