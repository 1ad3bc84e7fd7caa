"""Installing SFPI into a bundle, from its releases, a mirror or a local archive."""

from __future__ import annotations

import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.download import certificates, download
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.host import Host


def install(bundle: Bundle, release: sfpi.Release, host: Host, environ: Mapping[str, str]) -> str | None:
    """Install a release, and return what went wrong, if anything: this host may not need SFPI."""
    target = sfpi.bundled(bundle, release)
    work = target.with_name(".partial")
    try:
        with locked(target.with_name(".lock"), "Waiting for another install of SFPI"):
            if (target / sfpi.COMPILER).is_file():
                return None
            remove_tree(work)
            work.mkdir()
            try:
                _unpack(_obtain(bundle, release, host, environ, work), release, work)
                for old in target.parent.glob("[!.]*"):
                    remove_tree(old)
                (work / "sfpi").rename(target)
            finally:
                remove_tree(work)
    except (Failure, OSError, ValueError, tarfile.TarError) as error:
        return str(error)
    return None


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
