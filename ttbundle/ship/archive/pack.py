"""`ttbundle pack`: check a bundle, then write it to a file or a pipe."""

from __future__ import annotations

import fcntl
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.packages.install import compile_launcher
from ttbundle.runtime.weights.folders import OVERRIDE, places
from ttbundle.runtime.weights.prepare import ensure
from ttbundle.ship.archive.manifest import Manifest, checked
from ttbundle.ship.archive.selection import select
from ttbundle.ship.archive.writer import write_archive
from ttbundle.verify.check import bundle_root, check
from ttbundle.verify.findings import Findings

_NAMED = 20
_CLOCK_SLACK = 2 * 10**9
"""A disk's times can be this much coarser than the clock's, in nanoseconds."""


@dataclass(frozen=True)
class Packed:
    archive: Path
    digest: str
    entries: int
    unpacked_bytes: int
    packed_bytes: int
    edits: Sequence[str]


def pack(
    folder: Path,
    output: Path | None,
    environ: Mapping[str, str],
    *,
    weights: bool,
    warm: bool,
    keep_edits: bool,
) -> Packed:
    # What is packed is what the spec serves, whatever this shell happens to override.
    environ = {name: value for name, value in environ.items() if name not in (OVERRIDE, "MESH_DEVICE")}
    root = bundle_root(folder)
    output = output or Path(f"{root.name}.tar.zst")
    with _opened(output, root) as target:
        if weights:
            _fetch_weights(open_bundle(root, environ), environ)
        checked_at = time.time_ns() - _CLOCK_SLACK
        findings = check(root, environ, every_shard=weights)
        bundle = _accepted(findings, keep_edits)
        if not findings.problems:
            compile_launcher(bundle)  # A rebuild drops some, and the other end may be read-only.
        if bundle.plan.weights.files and not weights:
            say("No other host can fetch this bundle's weights. Add --weights, unless that host has them.")
        chosen = select(findings, bundle, environ, weights=weights, warm=warm)
        digest = replace(findings, problems=chosen.edits).digest
        manifest = Manifest(bundle.plan.name, digest, list(checked(chosen.in_order())))
        written = write_archive(manifest, chosen.sources, checked_at, target)
    edits = [each.shown(root) for each in chosen.edits]
    return Packed(output, digest, len(manifest.entries), manifest.size, written, edits)


def is_standard_output(output: Path | None) -> bool:
    return str(output) in ("-", "/dev/stdout")


def _fetch_weights(bundle: Bundle, environ: Mapping[str, str]) -> None:
    if bundle.installed:
        for profile in bundle.plan.profiles.values():
            if not all(place.marker for place in places(bundle, profile, environ)):
                ensure(bundle, profile, environ)


def _accepted(findings: Findings, keep_edits: bool) -> Bundle:
    bundle, problems = findings.bundle, findings.problems
    usable = bundle and bundle.installed and findings.packages
    if problems and not (keep_edits and usable):
        lines = [f"  {each.kind}: {each.shown(findings.root)}" for each in problems[:_NAMED]]
        lines += [f"  and {len(problems) - _NAMED} more"] if len(problems) > _NAMED else []
        choice = ", or pack them as they are with --keep-edits" if usable else ""
        raise Failure(
            "\n".join([f"{findings.root} fails verification:", *lines, *findings.notes]),
            f"Restore them with `ttbundle verify --repair`{choice}.",
        )
    if not (bundle and usable):
        raise Failure(f"{findings.root} is not installed from its lock", "Run its install.sh, then pack it.")
    return bundle


@contextmanager
def _opened(output: Path, root: Path) -> Iterator[BinaryIO]:
    """A file appears under its name only once it is whole."""
    piped = is_standard_output(output)
    if piped or (output.exists() and not output.is_file()):
        with os.fdopen(os.dup(sys.stdout.fileno()), "wb") if piped else output.open("wb") as stream:
            if stream.isatty():
                raise BadUsage(
                    "an archive cannot be written to a terminal", "Name a file with -o, or pipe it."
                )
            yield stream
        return
    output = output.resolve()
    if output.is_relative_to(root) and (output.parent != root or output.suffix != ".zst"):
        raise BadUsage(f"{output} would become a part of the bundle", "Name a file outside it with -o.")
    output.parent.mkdir(parents=True, exist_ok=True)
    # One name, so that the next run takes over what a killed one left.
    partial = output.with_name(f".{output.name}.partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), partial.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise Failure(f"another pack is writing {output}", "Wait for it, or name another file.")
        try:
            file.truncate(0)
            yield file
            partial.replace(output)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
