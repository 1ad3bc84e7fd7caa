import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.hub import LocalHub
from support.small import copy_local

import ttbundle
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.records import write_record
from ttbundle.runtime.bundle import LOCK, PLAN, STAMP, open_bundle
from ttbundle.runtime.bundle.lockfile import Lock, Request
from ttbundle.runtime.bundle.plan import Drafter, Plan, Profile, Weights
from ttbundle.runtime.weights import locate

# What prepare_model_dir.py does, on an interpreter that sees no package. FIRST and THEN run around it.
PREPARE = f"""
import json, os, pathlib, sys
sys.path.insert(0, {str(Path(ttbundle.__file__).parents[1])!r})
from ttbundle.runtime.base.errors import exit_code_of
from ttbundle.runtime.weights.prepare import main
exec(os.environ.get("FIRST", ""))
code = exit_code_of(lambda: main(pathlib.Path(sys.argv[1]), sys.argv[2:]))
exec(os.environ.get("THEN", ""))
sys.exit(code)
"""


@dataclass
class Folder:
    """As much of an installed bundle as preparing weights reads."""

    root: Path
    env: dict

    def build(self, ref=None, *, local=None, config_from=None, drafter=None):
        self.root.mkdir(exist_ok=True)
        files = copy_local(local, self.root / "weights") if local else {}
        weights = Weights(ref and HubRef(*ref), files, config_from and HubRef(*config_from))
        profiles = {
            "default": Profile(
                "default", drafter=drafter and Drafter("dflash2", HubRef(*drafter), 8, 32, True)
            ),
            "sampling": Profile("sampling"),
        }
        lock = Lock(Request("3.12", "2.34", (), "vllm==0.26.0", True), ())
        write_atomic(self.root / PLAN, Plan("tiny", "cpu", weights, profiles).to_bytes())
        write_atomic(self.root / LOCK, lock.to_bytes())
        write_record(self.root / "venv" / STAMP, 1, lock=lock.digest)
        write_atomic(
            self.root / "venv/bin/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n'.encode(), 0o777
        )
        return self

    def start(self, *args, **env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [sys.executable, "-I", "-S", "-c", PREPARE, self.root, *args]
        return subprocess.Popen(argv, env=self.env | env, text=True, **pipes)

    def prepare(self, *args, code=0, **env):
        """Returns what it said."""
        process = self.start(*args, **env)
        _, said = process.communicate(timeout=60)
        assert process.returncode == code, said
        assert "Traceback" not in said
        return said

    def bundle(self, **env):
        return open_bundle(self.root, self.env | env)

    def locate(self, profile="default", **env):
        bundle = self.bundle(**env)
        return locate(bundle, bundle.plan.profile(profile), self.env | env)

    def served(self, **env):
        located = self.locate(**env)
        assert located.ready
        return self.contents(located.model_dir)

    def saved(self):
        return {path.name: path.read_bytes() for path in self.root.glob(".saved/*/*/*")}

    def fill_cache(self, repo, revision="main", **options):
        """Download into a Hub cache with the real client."""
        script = (
            "import huggingface_hub as h, json, sys; print(h.snapshot_download(**json.loads(sys.argv[1])))"
        )
        arguments = json.dumps({"repo_id": repo, "revision": revision, **options})
        return Path(
            subprocess.check_output(
                [sys.executable, "-c", script, arguments], env=self.env, text=True
            ).strip()
        )

    @staticmethod
    def contents(folder):
        return {
            str(path.relative_to(folder)): path.read_bytes()
            for path in folder.rglob("[!.]*")
            if path.is_file()
        }


@pytest.fixture
def hub():
    with LocalHub() as server:
        yield server


@pytest.fixture
def folder(tmp_path, hub):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), **hub.env(tmp_path / "hf")}
    return Folder(tmp_path / "my bundle", env)


@pytest.fixture
def other(tmp_path, folder):
    return Folder(tmp_path / "other", folder.env)
