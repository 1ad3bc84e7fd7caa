"""SFPI as a part of a bundle: installing it from its releases, a mirror or an archive, and verifying it."""

import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.download import certificates, download
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.base.records import read_optional, write_record
from ttbundle.runtime.base.staging import commit, discard, staged
from ttbundle.runtime.base.tree import Tree, scan
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Difference, Incoming, Listing, Part, Report, below, folders_below
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.host import Host

RECORD = ".ttbundle-files.json"
"""In each release: {"format": 1, "files": {path: [sha256, size, executable]}, "links": {path: target}}."""
FORMAT = 1


def ensure(bundle: Bundle, environ: Mapping[str, str]) -> None:
    """Install SFPI into the bundle, even if this host has it, since the bundle may move to a host without."""
    ttnn = sfpi.find_ttnn(bundle)
    release = ttnn and sfpi.wanted(ttnn)
    if not (ttnn and release) or (sfpi.bundled(bundle, release) / sfpi.COMPILER).is_file():
        return
    try:
        _install(bundle, release, environ, again=False)
    except Failure as failure:  # Only warn: this host may have its own SFPI, or use only the mock mesh.
        other = sfpi.find(bundle, ttnn, Host.of(environ))
        without = f"--mock-mesh works without it, and real chips do not. {failure.hint}"
        say(f"SFPI {release.version} is not installed: {failure.message}")
        say(f"The one at {other} will be used." if other else without)


def _install(bundle: Bundle, release: sfpi.Release, environ: Mapping[str, str], *, again: bool) -> None:
    target, host = sfpi.bundled(bundle, release), Host.of(environ)
    try:
        with (
            locked(target.with_name(".lock"), "Waiting for another install of SFPI"),
            staged(target) as staging,
        ):
            if (target / sfpi.COMPILER).is_file() and not again:
                return
            archive = staging / release.file_name(host)
            _obtain(bundle, release, environ, archive)
            _unpack(archive, release)
            write_record(staging / RECORD, FORMAT, **scan(staging).to_json())
            commit(target, bundle.root, partial(_edits_in, target))
            for old, record in _releases(bundle).items():
                if old != target and record:  # A folder with no record may be the user's.
                    discard(old, bundle.root, partial(_edits_in, old))
    except (Failure, OSError, ValueError, tarfile.TarError) as error:
        raise Failure(str(error), release.remedy(host)) from None
    say(f"Installed SFPI {release.version}")


def _obtain(bundle: Bundle, release: sfpi.Release, environ: Mapping[str, str], archive: Path) -> None:
    source, name = environ.get(sfpi.SOURCE) or release.url, archive.name
    if "://" in source:
        url = f"{source.rstrip('/')}/{release.version}/{name}"
        download(url, archive, certificates(environ, bundle.venv))
        return
    local = Path(source).expanduser()
    if not (found := next(filter(Path.is_file, (local, local / name, local / release.version / name)), None)):
        raise Failure(f"there is no {name} at {source}")
    shutil.copyfile(found, archive)  # A copy, so that what is unpacked is what was hashed.


def _unpack(archive: Path, release: sfpi.Release) -> None:
    """Check an archive's sha256, and replace the archive with the content of its folder sfpi/."""
    if sha256_file(archive) not in release.archives.values():
        raise Failure(f"{archive.name} does not have the sha256 that this bundle's ttnn gives for it")
    with tarfile.open(archive) as tar:
        archive.unlink()
        # The hash came from ttnn, which bundle.lock pins, so the archive is as trusted as ttnn itself.
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)
        for member in tar:
            member.uid, member.gid, member.uname, member.gname = os.getuid(), os.getgid(), "", ""
            tar.extract(member, archive.parent)
    top = archive.with_name("sfpi")
    if not (top / sfpi.COMPILER).is_file():
        raise Failure(f"{archive.name} contains no sfpi/{sfpi.COMPILER}")
    for entry in list(top.iterdir()):
        entry.rename(top.with_name(entry.name))
    top.rmdir()


def _releases(bundle: Bundle) -> dict[Path, Tree | None]:
    return {each: _read_record(each) for each in sorted(bundle.root.glob("sfpi/[!.]*")) if each.is_dir()}


def _read_record(folder: Path) -> Tree | None:
    return read_optional(folder / RECORD, FORMAT, Tree.from_json)


def _differences(folder: Path, recorded: Tree) -> list[Difference]:
    found = scan(folder)
    old, new = {**recorded.files, **recorded.links}, {**found.files, **found.links}
    names = sorted(name for name in {*old, *new} - {RECORD} if old.get(name) != new.get(name))
    return [Difference.at(folder, name, extra=name not in old) for name in names]


def _edits_in(folder: Path) -> list[str]:
    return [
        each.name for each in _differences(folder, _read_record(folder) or Tree()) if each.kind != "missing"
    ]


class SfpiPart(Part):
    """Each release in `sfpi/` is compared with the record that its install wrote."""

    name = folder = "sfpi"

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        checked, differences, notes = 0, [], []
        for release, tree in _releases(bundle).items():
            if tree:
                checked += len(tree.files) + len(tree.links)
                differences += _differences(release, tree)
            else:
                notes.append(f"SFPI {release.name} has no record, and was not checked.")
        return Report(checked, differences, notes)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        if differences and (ttnn := sfpi.find_ttnn(bundle)) and (release := sfpi.wanted(ttnn)):
            _install(bundle, release, environ, again=True)
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        for release, tree in _releases(bundle).items():
            yield Listing(f"sfpi/{release.name}", release, tree or scan(release))
            yield Listing.of(f"sfpi/{release.name}", release, {RECORD: ""})

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        incoming: dict[str, Sequence[str] | None] = {}
        for version in folders_below("sfpi", digests):
            path = f"sfpi/{version}"
            old, brought = root / path, below(path, digests)
            theirs = not_ours(old, _edits_in(old), brought)
            whole = all((old / name).exists() for name in brought) and not not_ours(old, brought, brought)
            incoming[path] = None if whole and not theirs else theirs
        return nullcontext(incoming)
