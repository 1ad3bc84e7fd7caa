"""Installing SFPI into a bundle, from its releases, a mirror or a local archive."""

from __future__ import annotations

import http.client
import os
import shutil
import ssl
import tarfile
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.console import Progress, size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.host import Host

_SILENCE_SECONDS = 5


def install(bundle: Bundle, release: sfpi.Release, host: Host, environ: Mapping[str, str]) -> str | None:
    """Returns what went wrong, if anything: this machine may have no way to SFPI, nor need it."""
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
    except urllib.error.HTTPError as error:
        return f"its source answered {error.code}"
    except urllib.error.URLError as error:
        return f"its source is out of reach ({error.reason})"
    except (Failure, OSError, ValueError, http.client.HTTPException, tarfile.TarError) as error:
        return str(error)
    return None


def _obtain(
    bundle: Bundle, release: sfpi.Release, host: Host, environ: Mapping[str, str], work: Path
) -> Path:
    source, name = environ.get(sfpi.SOURCE) or release.url, release.file_name(host)
    if "://" in source:
        _download(f"{source.rstrip('/')}/{release.version}/{name}", work / name, bundle)
        return work / name
    local = Path(source).expanduser()
    found = (path for path in (local, local / name, local / release.version / name) if path.is_file())
    if (archive := next(found, None)) is None:
        raise Failure(f"there is no {name} at {source}")
    # A copy, so that what is unpacked is what was hashed.
    return Path(shutil.copyfile(archive, work / name))


def _download(url: str, target: Path, bundle: Bundle) -> None:
    context = ssl.create_default_context()
    # The bundle's own interpreter knows no CA file that survives a move.
    if (authorities := bundle.venv / "ssl/cacert.pem").is_file():
        context.load_verify_locations(authorities)
    progress = Progress()
    with (
        urllib.request.urlopen(url, timeout=_SILENCE_SECONDS, context=context) as reply,
        target.open("wb") as file,
    ):
        while chunk := reply.read1(1 << 20):
            file.write(chunk)
            progress.show(f"Fetching SFPI: {size(file.tell())}")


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
