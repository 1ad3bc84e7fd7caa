"""`ttbundle pack`: check a bundle, then write it to a file or a pipe."""

import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zstandard

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.progress import BYTES, Progress
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.launch.plan import without_overrides
from ttbundle.ship.archive import layout
from ttbundle.ship.archive.layout import BadArchive, Manifest, Member
from ttbundle.ship.archive.reader import reading
from ttbundle.ship.archive.selection import select
from ttbundle.verify.check import Findings, bundle_root, check

_NAMED = 20
_LEVEL = 1
"""The zstd level. Weights hardly compress at any level, and level 1 keeps up with a disk."""
_MOST_THREADS = 8
_CLOCK_SLACK = 2 * 10**9
"""How far a file's timestamps may lag behind the clock, in nanoseconds, on a coarse filesystem."""


class Packed(NamedTuple):
    """What `pack` reports. `digest` is the bundle's, as `verify` prints it, and `sha256` is the file's."""

    archive: Path
    sha256: str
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
    """Write an installed bundle as one archive, by default to <folder>.tar.zst."""
    root = bundle_root(folder)
    output = output or Path(f"{root.name}.tar.zst")
    options = [option for option, given in {"weights": weights, "warm": warm}.items() if given]
    with _opened(output, root) as target:
        checked_at = time.time_ns() - _CLOCK_SLACK
        findings = check(root, environ, quick=not weights)
        bundle = _accepted(findings, keep_edits)
        if bundle.plan.weights.files and not weights:
            say("No other host can fetch this bundle's weights. Add --weights, unless that host has them.")
        if warm and not findings.caches:
            say(f"{bundle.plan.name} has no tensor or kernel caches, so --warm adds nothing")
        # What is packed is what the spec serves, whatever this shell happens to override.
        chosen = select(findings, bundle, without_overrides(bundle, environ), options)
        digest = findings.digest_with(chosen.edits)
        manifest = Manifest(bundle.plan.name, digest, list(layout.safe_members(chosen.in_order())))
        written, sha256 = write_archive(manifest, chosen.sources, checked_at, target)
    if not is_standard_output(output) and output.is_file() and not manifest.is_private:
        os.umask(umask := os.umask(0o077))
        # Give the archive a new file's usual mode, unless other users cannot enter the bundle's folder.
        output.chmod(0o666 & ~umask if root.stat().st_mode & stat.S_IXOTH else 0o600)
    edits = [each.shown(root) for each in chosen.edits]
    return Packed(output, sha256, digest, len(manifest.members), manifest.size, written, edits)


def is_standard_output(output: Path | None) -> bool:
    """Tell whether `-o` names the pipe rather than a file."""
    return str(output) in ("-", "/dev/stdout")


def _accepted(findings: Findings, keep_edits: bool) -> Bundle:
    # A damaged cache does not stop a pack, since only its intact files are packed.
    problems = [each for each in findings.problems if each.part not in findings.caches]
    bundle = findings.bundle
    usable = bundle and bundle.installed and findings.reports["packages"].checked
    if problems and not (keep_edits and usable):
        lines = [f"  {each.file.kind}: {each.shown(findings.root)}" for each in problems[:_NAMED]]
        lines += [f"  and {len(problems) - _NAMED} more"] if len(problems) > _NAMED else []
        choice = ", or pack them as they are with --keep-edits" if usable else ""
        raise Failure(
            "\n".join([f"{findings.root} fails verification:", *lines, *findings.notes]),
            f"Restore them with `ttbundle verify BUNDLE --repair`{choice}.",
        )
    if not (bundle and usable):
        raise Failure(f"{findings.root} is not installed from its lock", "Run ./install.sh, then pack it.")
    return bundle


@contextmanager
def _opened(output: Path, root: Path) -> Iterator[BinaryIO]:
    """Open the output: a pipe or device as it is, or a private temporary file that is renamed at the end."""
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
    if output.exists() and output.stat().st_size and not _is_archive(output):
        raise BadUsage(f"{output} exists, and `pack` did not write it", "Move it away, or name another file.")
    # The temporary name is fixed, so that the next run reuses the file that a killed run left.
    partial = output.with_name(f".{SCRATCH}{output.name}")
    if partial.is_symlink():
        partial.unlink()
    busy = Failure(f"another pack is writing {output}", "Wait for it, or name another file.")
    with locked(partial, busy) as descriptor:
        try:
            os.fchmod(descriptor, 0o600)
            with os.fdopen(descriptor, "wb", closefd=False) as file:
                file.truncate(0)
                yield file
            partial.replace(output)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def _is_archive(path: Path) -> bool:
    with suppress(BadArchive), path.open("rb") as file, reading(file):
        return True
    return False


def write_archive(
    manifest: Manifest, sources: Mapping[str, str], checked_at: int, target: BinaryIO
) -> tuple[int, str]:
    """Write an archive, and return its size and sha256. Files changed since `checked_at` are hashed again."""
    # zstd's own threads compress while the next files are read.
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    frame = zstandard.ZstdCompressor(_LEVEL, write_checksum=True, threads=threads).compressobj()
    digest, written, done = hashlib.sha256(), 0, 0
    with Progress() as progress:
        for piece in _pieces(manifest, sources, checked_at):
            digest.update(packed := frame.compress(piece))
            written += target.write(packed)
            progress.count("Packing", done := done + len(piece), manifest.size, BYTES)
    # A failure above skips this flush, so that a reader sees a truncated zstd frame.
    digest.update(packed := frame.flush())
    return written + target.write(packed), digest.hexdigest()


def _pieces(manifest: Manifest, sources: Mapping[str, str], checked_at: int) -> Iterator[bytes]:
    yield manifest.to_bytes()
    for member in manifest.members:
        yield layout.header(manifest.name, member)
        if member.kind in layout.WITH_CONTENT:
            yield from _content(member, sources[member.path], checked_at)
            yield layout.padding(member.size)
    yield layout.END


def _content(member: Member, source: str, checked_at: int) -> Iterator[bytes]:
    """Yield a file's content, and fail if it has changed. It is hashed only if touched since `checked_at`."""
    file = os.open(source, os.O_RDONLY)
    try:
        before, left = os.fstat(file), member.size
        digest = hashlib.sha256() if before.st_ctime_ns >= checked_at else None
        while left and (chunk := os.read(file, min(left, layout.CHUNK))):
            left -= len(chunk)
            if digest:
                digest.update(chunk)
            yield chunk
        same = (
            digest.hexdigest() == member.value if digest else os.fstat(file).st_mtime_ns == before.st_mtime_ns
        )
    finally:
        os.close(file)
    if left or not same or before.st_size != member.size:
        raise Failure(f"{source} changed while it was being packed", "Pack again once nothing writes to it.")
