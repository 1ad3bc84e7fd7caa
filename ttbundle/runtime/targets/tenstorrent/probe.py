"""The checks that only `doctor` makes. It opens the mesh, as a card can look healthy and still not open."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.interface import Finding, Launch
from ttbundle.runtime.targets.tenstorrent import caches
from ttbundle.runtime.targets.tenstorrent.cache_key import cache_key
from ttbundle.runtime.targets.tenstorrent.failures import KNOWN_FAILURES, RESET_HINT
from ttbundle.runtime.targets.tenstorrent.settings import settle
from ttbundle.runtime.targets.tenstorrent.start import hold_chips

_SUBJECT = "open"
_SECONDS = 300
_SCRIPT = """\
import sys, ttnn
ttnn.close_mesh_device(ttnn.open_mesh_device(ttnn.MeshShape(*map(int, sys.argv[1:]))))
"""


def cache_state(launch: Launch) -> Finding:
    cache = caches.Cache(caches.base_of(launch) / cache_key(launch, settle(launch)))
    if cache.record()["booted"]:
        return Finding("caches", f"warm, in {cache.folder}")
    failure = caches.shortage(cache, launch)
    return Finding.failed("caches", failure) if failure else Finding("caches", caches.COLD)


def open_mesh(launch: Launch, env: Mapping[str, str]) -> Finding:
    settings = replace(settle(launch), grant=env["TT_VISIBLE_DEVICES"])
    mesh = settings.mesh
    say(f"Opening the mesh {mesh.name}")
    # With a kernel cache of its own, this also proves the compiler, and disturbs no boot.
    with hold_chips(launch, settings, say), tempfile.TemporaryDirectory(dir=launch.private_dir) as scratch:
        command = [str(launch.bundle.python), "-I", "-c", _SCRIPT, str(mesh.rows), str(mesh.columns)]
        own = {"TT_METAL_CACHE": scratch, "TT_METAL_LOGS_PATH": scratch, "TMPDIR": scratch}
        try:
            done = subprocess.run(
                command,
                env={**env, **own},
                cwd=scratch,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Finding.failed(_SUBJECT, NoDevices(f"the mesh did not open in {_SECONDS} s", RESET_HINT))
    if done.returncode == 0:
        kind = "mock mesh" if launch.mock_mesh else "mesh"
        return Finding(_SUBJECT, f"ttnn opened and closed the {kind} {mesh.name} on {settings.grant}")
    for pattern, failure in KNOWN_FAILURES:
        if re.search(pattern, done.stdout):
            return Finding.failed(_SUBJECT, failure)
    # ttnn follows its message with a native backtrace, each line of which starts with dashes.
    lines = [line for line in done.stdout.splitlines() if not line.lstrip().startswith("---")]
    tail = "".join(f"\n  {line[:300]}" for line in lines[-6:])
    return Finding.failed(
        _SUBJECT, NoDevices(f"ttnn could not open the mesh (exit {done.returncode}):{tail}", RESET_HINT)
    )
