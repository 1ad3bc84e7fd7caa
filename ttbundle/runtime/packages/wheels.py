"""Wheels that come from no index: choosing them, and reading what they need."""

import re
import zipfile
from collections.abc import Iterable, Sequence
from email.parser import BytesHeaderParser
from functools import cache
from pathlib import Path
from typing import Literal

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages.names import name_in_wheel, provided_by

_NEWEST_GLIBC = 40
"""The last manylinux_2_N that uv can install for."""


_HEADERS_BYTES = 4 << 20
"""How much of a wheel's METADATA is read. Its requirements come before its description."""


def requirements_in(metadata: bytes) -> list[str]:
    """Return the requirements that a METADATA file lists."""
    texts = BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", [])
    # PyTorch's own index labels its CPU builds; conda-forge's is the same version without the label.
    return [re.sub(r"^(torch\w*\s*==\s*[\d.]+)\+cpu", r"\1", text) for text in texts]


def describe_wheel(path: Path, origin: Literal["hub", "local"], file: str, request: Request) -> Package:
    """Return the lock's record of a wheel file, or raise if this bundle cannot use the wheel."""
    from packaging.requirements import Requirement
    from packaging.utils import parse_wheel_filename

    try:
        name, version, _, _ = parse_wheel_filename(path.name)
        with zipfile.ZipFile(path) as archive:
            (member,) = (each for each in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", each))
            with archive.open(member) as metadata:
                requires = requirements_in(metadata.read(_HEADERS_BYTES))
        addresses = [text for text in requires if Requirement(text).url and "extra ==" not in text]
    except (ValueError, zipfile.BadZipFile) as error:
        raise BadUsage(
            f"{path} is not a wheel: {error}", "Build or download it again, and keep its name."
        ) from None
    if name in ("torch", "torchvision") and any(text.startswith("pytorch ") for text in request.conda):
        raise BadUsage(
            f"{path.name} cannot be used: {name} comes from conda-forge", "Set packages.torch instead."
        )
    if addresses:
        raise BadUsage(
            f"{path.name} depends on an address: {addresses[0]}", "Rebuild it to depend on a name."
        )
    best_wheel([path.name], request)
    kept = tuple(text for text in requires if not Requirement(text).url)
    return Package(
        name, str(version), origin, file, sha256_file(path), provides=provided_by(name), requires=kept
    )


def choose(name: str, files: Iterable[str], place: str, request: Request) -> str:
    """Return the one wheel of a package among a folder's files."""
    names = {file: name_in_wheel(file) for file in sorted(files) if file.endswith(".whl")}
    found = [file for file, each in names.items() if name in (each, provided_by(each))]
    if not found:
        raise BadUsage(
            f"{place} contains no wheel of {name}",
            f"Fix packages.wheels.{name}, or supply it with --wheel FILE.",
        )
    fitting = [file for file in found if fits(file, request)]
    if len({tuple(file.rpartition("/")[2].split("-")[:-3]) for file in fitting}) > 1:
        raise BadUsage(
            f"{place} contains several versions of {name}: {', '.join(fitting)}",
            f"Name one file in packages.wheels.{name}.",
        )
    return best_wheel(found, request)


def best_wheel(files: Sequence[str], request: Request) -> str:
    """Return the wheel that an installer on the bundle's platform would prefer."""
    ranks = {file: rank for file in files if (rank := _rank(file, request)) is not None}
    if not ranks:
        raise BadUsage(
            f"{', '.join(files)} will not run on Python {request.python}, "
            f"on Linux x86_64 with glibc up to 2.{_NEWEST_GLIBC}",
            "Use a wheel built for that platform, or change packages.python.",
        )
    return min(ranks, key=ranks.__getitem__)


def fits(file: str, request: Request) -> bool:
    """Return whether a wheel of this name runs on the bundle's Python and platform."""
    return _rank(file, request) is not None


def _rank(file: str, request: Request) -> int | None:
    from packaging.tags import parse_tag

    order = _tag_order(request.python, request.glibc)
    parts = file.removesuffix(".whl").rpartition("/")[2].split("-")
    tags = map(str, parse_tag("-".join(parts[-3:]))) if len(parts) >= 5 else ()
    return min((order[tag] for tag in tags if tag in order), default=None)


@cache
def _tag_order(python: str, glibc: str) -> dict[str, int]:
    from packaging.tags import compatible_tags, cpython_tags

    version, interpreter = tuple(map(int, python.split("."))), f"cp{python.replace('.', '')}"
    oldest = int(glibc.split(".")[1])
    fitting = [f"manylinux_2_{minor}_x86_64" for minor in range(oldest, 4, -1)]
    fitting += [f"{name}_x86_64" for name in ("manylinux2014", "manylinux2010", "manylinux1", "linux")]
    # Wheels for a newer glibc rank last, since they raise the glibc that the bundle needs on its host.
    newer = [[f"manylinux_2_{minor}_x86_64"] for minor in range(oldest + 1, _NEWEST_GLIBC + 1)]
    tags = dict.fromkeys(
        tag
        for platforms in (fitting, *newer)
        for tag in (
            *cpython_tags(version, [interpreter], platforms),
            *compatible_tags(version, interpreter, platforms),
        )
    )
    return {str(tag): rank for rank, tag in enumerate(tags)}
