"""Installing SFPI into a bundle, from its releases, a mirror or a local archive."""

from __future__ import annotations

import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.download import certificates, download
from ttbundle.runtime.base.errors import Damaged, Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, remove_tree
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import SCRATCH, save_aside
from ttbundle.runtime.base.tree import Tree, scan
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Difference
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.host import Host

RECORD = ".ttbundle-files.json"
"""In each release: {"format": 1, "files": {path: [sha256, size, executable]}, "links": {path: target}}."""
FORMAT = 1


def install(
    bundle: Bundle, release: sfpi.Release, host: Host, environ: Mapping[str, str], *, again: bool = False
) -> str | None:
    """Install a release, and return what went wrong, if anything: this host may not need SFPI."""
    target = sfpi.bundled(bundle, release)
    work = target.with_name(f".{SCRATCH}install")
    try:
        with locked(target.with_name(".lock"), "Waiting for another install of SFPI"):
            if (target / sfpi.COMPILER).is_file() and not again:
                return None
            remove_tree(work)
            work.mkdir()
            try:
                _unpack(_obtain(bundle, release, host, environ, work), release, work)
                record = {"format": FORMAT, **scan(work / "sfpi").to_json()}
                (work / "sfpi" / RECORD).write_bytes(json_bytes(record))
                for old in target.parent.glob("[!.]*"):
                    if old == target or read_record(old):  # With no record, it may not be ours.
                        save_aside(old, edits_in(old), bundle.root)
                        old.rename(work / f"old-{old.name}")
                (work / "sfpi").rename(target)
            finally:
                remove_tree(work)
    except (Failure, OSError, ValueError, tarfile.TarError) as error:
        return str(error)
    return None


def read_record(folder: Path) -> Tree | None:
    """Read the list of an installed release's files, if it has one."""
    try:
        return Tree.from_json(read_versioned(folder / RECORD, FORMAT, ""))
    except (FileNotFoundError, NotADirectoryError, Damaged, KeyError, TypeError, AttributeError):
        return None


def differences(folder: Path, recorded: Tree) -> list[Difference]:
    """Name each changed, missing or extra file of an installed release."""
    found = scan(folder)
    old, new = {**recorded.files, **recorded.links}, {**found.files, **found.links}
    names = sorted(name for name in {*old, *new} - {RECORD} if old.get(name) != new.get(name))
    return [Difference.at(folder, name, extra=name not in old) for name in names]


def edits_in(folder: Path) -> list[str]:
    """Name the files of an installed release that its record does not vouch for."""
    return [
        each.name for each in differences(folder, read_record(folder) or Tree()) if each.kind != "missing"
    ]


def _obtain(
    bundle: Bundle, release: sfpi.Release, host: Host, environ: Mapping[str, str], work: Path
) -> Path:
    source, name = environ.get(sfpi.SOURCE) or release.url, release.file_name(host)
    if "://" in source:
        url = f"{source.rstrip('/')}/{release.version}/{name}"
        download(url, work / name, certificates(environ, bundle.venv))
        return work / name
    local = Path(source).expanduser()
    found = (path for path in (local, local / name, local / release.version / name) if path.is_file())
    if (archive := next(found, None)) is None:
        raise Failure(f"there is no {name} at {source}")
    # A copy, so that what is unpacked is what was hashed.
    return Path(shutil.copyfile(archive, work / name))


def _unpack(archive: Path, release: sfpi.Release, work: Path) -> None:
    if sha256_file(archive) not in release.archives.values():
        raise Failure(f"{archive.name} does not have the sha256 that this bundle's ttnn gives for it")
    with tarfile.open(archive) as tar:
        # Its hash came from ttnn, which the lock pins, so it is as trusted as the code that will run it.
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)
        for member in tar:
            member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
            tar.extract(member, work)
    if not (work / "sfpi" / sfpi.COMPILER).is_file():
        raise Failure(f"{archive.name} holds no sfpi/{sfpi.COMPILER}")
