"""Finding a bundle's ttnn, and SFPI, the compiler that ttnn runs for its kernels.

ttnn's wheel names the exact release of SFPI that it needs, but does not include it.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.tenstorrent.host import Host

COMPILER = "compiler/bin/riscv-tt-elf-g++"
SOURCE = "TTBUNDLE_SFPI_SOURCE"


class Release(NamedTuple):
    """The release of SFPI that a ttnn names."""

    version: str
    url: str
    """Where the releases are."""
    archives: Mapping[str, str]
    """The sha256 of the x86_64 archive for each family of distributions."""

    def file_name(self, host: Host) -> str:
        """Return the name of the archive for a host's distribution."""
        family = "fedora" if host.is_fedora_like() and "fedora" in self.archives else "debian"
        return f"sfpi_{self.version}_x86_64_{family}.txz"

    def remedy(self, host: Host) -> str:
        """Tell the user how to get this release."""
        return (
            f"Run ./install.sh where {self.url} is in reach, "
            f"or with {SOURCE} set to a mirror of it or to a copy of {self.file_name(host)}."
        )


def find_ttnn(bundle: Bundle) -> Path | None:
    """Return ttnn's folder, or None if the bundle is not installed yet."""
    if not bundle.installed:
        return None
    if (ttnn := bundle.site_packages / "ttnn").is_dir():
        return ttnn
    raise Failure(f"ttnn is missing from {bundle.venv}", "Delete that folder and run ./install.sh again.")


def wanted(ttnn: Path) -> Release | None:
    """Return the release that a ttnn was built with, or None if it does not say."""
    path = ttnn / "tt_metal/sfpi-version"
    text = path.read_text() if path.is_file() else ""
    values = dict(re.findall(r"^sfpi_(\w+)=['\"]?([^'\"\s]*)", text, re.MULTILINE))
    if not re.fullmatch(r"\w[\w.+-]*", values.get("version", "")):
        return None
    keys = {family: f"x86_64_{family}_txz_hash" for family in ("debian", "fedora")}
    return Release(
        version=values["version"],
        url=f"{values.get('repo', '')}/releases/download",
        archives={family: values[key] for family, key in keys.items() if key in values},
    )


def bundled(bundle: Bundle, release: Release) -> Path:
    """Return where a bundle keeps a release: outside venv/, so that it outlives a reinstall."""
    return bundle.root / "sfpi" / release.version


def find(bundle: Bundle, ttnn: Path, host: Host) -> Path | None:
    """Find ttnn's exact SFPI release in the bundle, the wheel or the host. Another one can break kernels."""
    release = wanted(ttnn)
    if release and (bundled(bundle, release) / COMPILER).is_file():
        return bundled(bundle, release)
    for folder in (ttnn / "runtime/sfpi", on_host(host)):
        if (version := version_of(folder)) and (release is None or version == release.version):
            return folder
    return None


def check(bundle: Bundle, ttnn: Path, host: Host) -> str:
    """Return the folder of the SFPI that a start would use, or refuse one that is missing or does not run."""
    if folder := find(bundle, ttnn, host):
        output = _output(
            folder, ["-E", "-x", "c++", os.devnull], {"LD_LIBRARY_PATH": str(bundle.venv / "lib")}
        )
        if complaint := re.search(
            r"error while loading shared libraries: .*|version `\S+' not found", output
        ):
            raise Failure(
                f"the SFPI at {folder} does not run: {complaint[0]}",
                "`ttbundle verify BUNDLE --repair` restores the libraries in venv/lib. If it wants a newer "
                "glibc, delete sfpi/ and run ./install.sh here, to get the build for this distribution.",
            )
        return str(folder)
    if (release := wanted(ttnn)) is None:
        hint = f"Install the one that this ttnn was built with at {on_host(host)}."
        raise Failure("there is no SFPI, and this ttnn does not name its version", hint)
    but = f"the host's is {other}" if (other := version_of(on_host(host))) else "it is not installed"
    raise Failure(
        f"this ttnn compiles its kernels with SFPI {release.version}, but {but}", release.remedy(host)
    )


def on_host(host: Host) -> Path:
    """Return where Tenstorrent's installer puts SFPI."""
    return host.root / "opt/tenstorrent/sfpi"


def version_of(folder: Path) -> str | None:
    """Return the version that an SFPI's compiler reports, or None if it does not run here."""
    version = re.search(r"sfpi:([\w.+-]+)", _output(folder, ["--version"], {}))
    return version[1] if version else None


def _output(folder: Path, args: list[str], env: Mapping[str, str]) -> str:
    if not (folder / COMPILER).is_file():
        return ""
    from ttbundle.runtime.base.programs import ProgramFailed, run

    try:
        done = run([folder / COMPILER, *args], timeout=10, env=env, check=False)
    except ProgramFailed:
        return ""
    return done.stdout + done.stderr
