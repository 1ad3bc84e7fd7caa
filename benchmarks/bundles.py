"""ttbundle's side: a catalog bundle, run through its commands."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.processes import TTBUNDLE, Sample, environment, run
from benchmarks.rows import OURS
from benchmarks.servers import Command
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.packages.store import Store
from ttbundle.spec.catalog import CATALOG


@dataclass(frozen=True)
class Ours:
    """A catalog model's bundle in the work folder."""

    work: Path
    model: str
    store: Path
    mock_mesh: bool = False
    plugin: Path | None = None
    program: Path = TTBUNDLE
    extra_env: Mapping[str, object] = field(default_factory=dict)
    name = OURS

    @property
    def folder(self) -> Path:
        return self.work / self.model

    @property
    def venv(self) -> Path:
        return self.folder / "venv"

    @property
    def caches(self) -> list[Path]:
        return [self.store]

    @property
    def cached(self) -> bool:
        lock, store = self.bundle.lock, Store(self.store)
        return all(store.unpacked(package, lock.request).tree() for package in lock.packages)

    @property
    def spec(self) -> Path:
        return self.work / f"{self.model}-spec/spec.toml"

    @property
    def adapter(self) -> Path:
        return self.spec.with_name("adapter") / "host_llama.py"

    @property
    def weights(self) -> Path:
        return self.folder / "model-dir"

    @property
    def bundle(self) -> Bundle:
        return open_bundle(self.folder, {})

    @property
    def has_served(self) -> bool:
        return (self.folder / ".run").exists()

    @property
    def env(self) -> dict[str, object]:
        # The baseline installs no SFPI, and the mock mesh needs none.
        places = {"TTBUNDLE_CACHE_DIR": self.store, "HF_HOME": self.folder / ".hf"}
        return {**places, "TTBUNDLE_SFPI_SOURCE": self.work / "no-sfpi", **self.extra_env}

    def ttbundle(self, *args: object) -> Sample:
        """Time a ttbundle command."""
        return run(self.program, *args, env=self.env)

    def build(self, *options: str) -> Sample:
        """Time a build from the spec as it is now."""
        wheels: Sequence[object] = ("--wheel", self.plugin) if self.plugin else ()
        return self.ttbundle("build", self.spec, "-o", self.folder, *wheels, *options)

    def write_recipe(self, more: str = "") -> None:
        """Build from a new spec that extends the catalog's by `more`, and that a row may edit."""
        remove_tree(self.spec.parent)
        self.spec.parent.mkdir(parents=True)
        text = f'extends = "{self.model}"\nname = "{self.model}"\n'
        if self.mock_mesh:
            shutil.copytree(CATALOG.with_name("vllm_models") / self.model, self.adapter.parent)
            text += '[adapter]\ncode = "adapter"\n'
        self.spec.write_text(text + more)
        self.build()

    def prepared(self) -> Ours:
        """Bring it up to date: built, installed, with its weights."""
        self.write_recipe()
        self.install()
        self.prepare_weights()
        return self

    def prepare_weights(self) -> Sample:
        """Time prepare_model_dir.py."""
        return run(self.folder / "prepare_model_dir.py", env=self.env)

    def uninstall(self) -> None:
        """Delete all but the recipe and the weights."""
        for name in ("venv", ".cache", ".tt_cache", ".run"):
            remove_tree(self.folder / name)
        for bytecode in list((self.folder / ".ttbundle").rglob("__pycache__")):
            remove_tree(bytecode)

    def install(self) -> Sample:
        """Time install.sh."""
        return run(self.folder / "install.sh", env=self.env)

    def command(self) -> Command:
        """Return the command that serves it."""
        options = ["--mock-mesh"] if self.mock_mesh else []
        return Command([self.folder / "run.sh", *options], self.env, self.work)

    def launch_plan(self) -> dict[str, Any]:
        """Return the `argv` and `env` with which the launcher would start vLLM."""
        printing = [*map(str, self.command().argv), "--print-json"]
        done = subprocess.run(printing, env=environment(self.env), capture_output=True, check=True)
        return dict(json.loads(done.stdout))
