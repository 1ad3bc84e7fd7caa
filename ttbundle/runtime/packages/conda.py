"""Layer 1: pin from conda-forge the interpreter, native libraries, and PyTorch if the request names it."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from ttbundle.runtime.base.errors import BadUsage, NeedsNetwork
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages.sources import CONDA_HINT, Sources
from ttbundle.runtime.packages.wheels import requirements_in

if TYPE_CHECKING:
    from rattler import RepoDataRecord

DISTRIBUTIONS = {"pytorch": "torch", "torchvision": "torchvision"}
_REPODATA_SECONDS = 300


def solve_conda(sources: Sources) -> list[Package]:
    """Pin layer 1. Other Python packages, such as numpy, are left to layer 2, where a spec chooses them."""
    records = {record.name.normalized: record for record in _solve(sources)}
    kept: dict[str, Package] = {}
    queue = [spec.split()[0] for spec in sources.request.conda]
    while queue:
        name = queue.pop()
        if name in kept or not (record := records.get(name)):
            continue
        depends = [spec.split()[0] for spec in record.depends]
        if name in DISTRIBUTIONS or not {"python", "typing_extensions"} & set(depends):
            file = f"{record.subdir}/{record.file_name}"
            sha256, provides = (record.sha256 or b"").hex(), DISTRIBUTIONS.get(name, "")
            kept[name] = Package(
                name, str(record.version), "conda", file, sha256, record.license or "", provides
            )
            queue += depends
    sources.fetch_conda(distributions := [kept[name] for name in DISTRIBUTIONS if name in kept])
    for package in distributions:
        folder = sources.store.unpacked(package, sources.request).files
        (metadata,) = folder.glob(f"{sources.request.site_packages}/{package.provides}-*.dist-info/METADATA")
        requires = [text for text in requirements_in(metadata.read_bytes()) if "extra ==" not in text]
        kept[package.name] = replace(package, requires=tuple(requires))
    return list(kept.values())


def _solve(sources: Sources) -> list[RepoDataRecord]:
    client = sources.client(_REPODATA_SECONDS)
    from rattler import BuildString, Gateway, GenericVirtualPackage, PackageName, Version, exceptions, solve

    host = {"__glibc": sources.request.glibc, "__linux": "4.18", "__unix": "0"}
    call = solve(
        [sources.channel()],
        sources.request.conda,
        gateway=Gateway(cache_dir=sources.store.downloads / "conda", client=client),
        platforms=["linux-64", "noarch"],
        virtual_packages=[
            GenericVirtualPackage(PackageName(name), Version(version), BuildString("0"))
            for name, version in host.items()
        ],
    )
    try:
        return asyncio.run(call)
    except exceptions.SolverError as error:
        raise BadUsage(
            f"conda-forge cannot supply {', '.join(sources.request.conda)}: {error}",
            "Change packages.torch or packages.python.",
        ) from None
    except exceptions.GatewayError:
        raise NeedsNetwork("conda-forge is out of reach", CONDA_HINT) from None
    finally:
        # rattler's thread is still inside Python just after it answers, and an exit then can crash it.
        time.sleep(0.1)
