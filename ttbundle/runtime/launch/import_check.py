"""The last step of an install: prove that the server could start, before anyone waits for weights."""

from __future__ import annotations

import json
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.processes import signal_on_parent_death
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.launch.environment import private_dir
from ttbundle.runtime.launch.layout import lay_out, make_private
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import LaunchPlan, launch_of, preview
from ttbundle.runtime.targets import target_for

_PROVED = ".ttbundle/proved"
_SECONDS = 600
_SHOWN_LINES = 12


def prove(bundle: Bundle, environ: Mapping[str, str], known: Path) -> None:
    """`known` is a folder that remembers what has passed, so that the same is never proved twice."""
    key, record = _key(bundle), bundle.venv / _PROVED
    proof = target_for(bundle.plan.kind).import_check(bundle)
    if not (record.exists() and record.read_text() == key):
        if not (known / key).exists():
            say("Checking that the server can start")
            _run(bundle, environ)
            with suppress(OSError):
                write_atomic(known / key, b"")
        with suppress(OSError):  # A read-only folder is proved again next time.
            write_atomic(record, key.encode())
    if proof.blocker:
        say(f"It cannot serve yet: {proof.blocker}")


def _key(bundle: Bundle) -> str:
    """All that the proof depends on. The spec's schema has already vouched for numbers and switches."""
    code = {name: sha256 for name, sha256 in read_recipe_files(bundle.root).items() if name.endswith(".py")}
    profiles = [
        [each.args, each.env, {key: value for key, value in each.serve.items() if isinstance(value, str)}]
        for each in bundle.plan.profiles.values()
    ]
    return digest_of([bundle.lock.digest, code, str(bundle.plan.adapter), profiles])


def _trial(bundle: Bundle, scratch: Path, profile: str, target_options: Mapping[str, str]) -> LaunchPlan:
    """A launch in which nothing of the caller's counts, and that writes only in `scratch`."""
    options = Options(profile=profile, target=target_options)
    launch = launch_of(replace(bundle, state=scratch), {}, options)
    return preview(launch._replace(private_dir=scratch), options)


def _run(bundle: Bundle, environ: Mapping[str, str]) -> None:
    proof = target_for(bundle.plan.kind).import_check(bundle)
    make_private(private_dir(environ))
    with tempfile.TemporaryDirectory(dir=private_dir(environ), prefix="") as scratch:
        plans = {name: _trial(bundle, Path(scratch), name, proof.options) for name in bundle.plan.profiles}
        plan = next(iter(plans.values()))
        lay_out(plan)
        adapter = bundle.plan.adapter
        task = {
            "check": proof.check,
            "adapter": adapter and vars(adapter),
            "profiles": {} if proof.blocker else {name: each.argv[3:] for name, each in plans.items()},
        }
        command = [str(bundle.python), "-m", "ttbundle.runtime.engine.import_check"]
        try:
            done = subprocess.run(
                command,
                input=json.dumps(task),
                env=plan.env,
                cwd=plan.cwd,
                capture_output=True,
                errors="replace",
                timeout=_SECONDS,
                preexec_fn=lambda: signal_on_parent_death(signal.SIGKILL),
            )
        except subprocess.TimeoutExpired:
            raise Failure(
                f"importing the server's code took over {_SECONDS} s", "Run ./install.sh again."
            ) from None
        verdict = plan.cwd / "verdict.json"
        if verdict.exists():
            if failure := json.loads(verdict.read_bytes()):
                raise Failure(*failure)
            return
    tail = "\n".join(done.stderr.splitlines()[-_SHOWN_LINES:])
    raise Failure(
        f"importing the server's code crashed (exit {done.returncode}):\n{tail}",
        "Check that the bundle's wheels fit this host and each other.",
    )
