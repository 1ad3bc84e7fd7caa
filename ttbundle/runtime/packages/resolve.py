"""Choose versions in two layers: conda-forge packages (1) with rattler, then Python packages (2) with uv."""

from __future__ import annotations

import asyncio
import json
import re
import time
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, NeedsNetwork
from ttbundle.runtime.bundle.lockfile import Lock, Package, Request
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.layout import add_to_store
from ttbundle.runtime.packages.names import ON_NO_INDEX, metadata_text, name_of, provided_by
from ttbundle.runtime.packages.sources import CONDA_HINT, Sources
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import best_wheel, requirements_in

if TYPE_CHECKING:
    from rattler import RepoDataRecord

_DISTRIBUTIONS = {"pytorch": "torch", "torchvision": "torchvision"}
_REPODATA_SECONDS = 300


def resolve(
    store: Store, request: Request, previous: Lock | None, wheels: Sequence[Package], spare: Sequence[Package]
) -> tuple[Package, ...]:
    """Resolve a request with `wheels` fixed, preferring the versions in `previous`, then those in `spare`."""
    say("Resolving packages")
    old = previous or Lock(replace(request, conda=(), vllm=""), ())
    with store.in_use() as scratch:
        tools.require(store, "pinning")
        sources, fixed = Sources(store, request, scratch), list(wheels)
        if old.request.conda == request.conda:
            fixed += [each for each in old.packages if each.origin == "conda"]
        else:
            fixed += _pin_conda(sources)
        if "vllm" not in {*request.hub_wheels, *(each.distribution for each in wheels)}:
            same = (old.request.vllm, old.request.python) == (request.vllm, request.python)
            vllm = old.find("vllm")
            fixed.append(vllm if vllm and vllm.origin == "index" and same else _pin_vllm(sources))
        known = {each.name: each for each in (*spare, *old.packages) if each.origin == "index"}
        preferred = [each for each in known.values() if each.distribution != "vllm"]
        return (*fixed, *_pin_the_rest(sources, fixed, preferred))


def _pin_conda(sources: Sources) -> list[Package]:
    """Pin layer 1. Other Python packages, such as numpy, are left to layer 2, where a spec chooses them."""
    records = {record.name.normalized: record for record in _solve(sources)}
    kept: dict[str, Package] = {}
    queue = [spec.split()[0] for spec in sources.request.conda]
    while queue:
        name = queue.pop()
        if name in kept or not (record := records.get(name)):
            continue
        depends = [spec.split()[0] for spec in record.depends]
        if name in _DISTRIBUTIONS or not {"python", "typing_extensions"} & set(depends):
            file = f"{record.subdir}/{record.file_name}"
            sha256, provides = (record.sha256 or b"").hex(), _DISTRIBUTIONS.get(name, "")
            kept[name] = Package(
                name, str(record.version), "conda", file, sha256, record.license or "", provides
            )
            queue += depends
    sources.fetch_conda(distributions := [kept[name] for name in _DISTRIBUTIONS if name in kept])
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


def _pin_vllm(sources: Sources) -> Package:
    """Pin vLLM alone, with what it needs on this target."""
    request = sources.request
    (package,) = _uv_compile(sources, {"": [request.vllm]}, (), alone=True)
    root = sources.unpack([package], sources.scratch)[package]
    (metadata,) = root.glob(f"{request.site_packages}/*.dist-info/METADATA")
    requires = tuple(requirements_in(metadata.read_bytes()))
    package = replace(package, provides=provided_by(package.name), requires=requires)
    add_to_store(sources.store, package, request, root)  # The install need not download it again.
    return package


def _pin_the_rest(sources: Sources, pinned: Sequence[Package], preferred: Sequence[Package]) -> list[Package]:
    """Pin all that the request and the `pinned` packages need. `preferred` versions stay where they can."""
    request = sources.request
    stubs = {
        package.distribution: _stub(package, sources.scratch) for package in pinned if package.distribution
    }
    absent = {*request.excludes, *request.hub_wheels, *ON_NO_INDEX} - stubs.keys()
    # A wheel takes the place of a requirement of the same name; conda's versions are respected.
    replaced = {package.distribution for package in pinned if package.origin in ("hub", "local")}

    def kept(texts: Sequence[str]) -> list[str]:
        return [text for text in texts if name_of(text) not in replaced]

    inputs = {
        "": [*kept(request.requirements), *(f"{name} @ {stub.as_uri()}" for name, stub in stubs.items())],
        "--constraints": request.constraints,
        "--overrides": kept(request.overrides),
        "--excludes": sorted(absent),
    }
    packages = _uv_compile(sources, inputs, preferred)
    named = set(map(name_of, request.requirements))
    cuda = [each.name for each in packages if _is_cuda(each) and each.name not in named]
    # Refuse CUDA only beside conda-forge's CPU torch. A torch from the index needs its CUDA libraries.
    if cuda and any(each.provides == "torch" for each in pinned):
        raise BadUsage(
            f"a requirement or wheel brings in CUDA, which this target cannot use: {', '.join(cuda)}",
            "Choose its CPU build. To install these anyway, name each in packages.requirements.",
        )
    return packages


def _is_cuda(package: Package) -> bool:
    """Tell whether a package is one of NVIDIA's binary libraries, which take gigabytes."""
    return package.name.startswith(("nvidia-", "cuda-")) and not package.file.endswith("-any.whl")


def _uv_compile(
    sources: Sources, inputs: dict[str, Sequence[str]], preferred: Sequence[Package], *, alone: bool = False
) -> list[Package]:
    """Run `uv pip compile`. `inputs` maps each option to its file's lines. `alone` (vLLM) is --no-deps."""
    import tomli

    folder, arguments = sources.folder(), ["--no-deps"] if alone else []
    for flag, lines in inputs.items():
        if lines:
            (folder / f"input{flag}.txt").write_text("\n".join(lines), encoding="utf-8")
            arguments += filter(None, [flag, str(folder / f"input{flag}.txt")])
    sdist = alone and sources.request.vllm_from_sdist
    output = folder / "pylock.toml"
    rows = (
        f"[[packages]]\nname = {json.dumps(p.name)}\nversion = {json.dumps(p.version)}\n" for p in preferred
    )
    output.write_text(f'lock-version = "1.0"\ncreated-by = "ttbundle"\n{"".join(rows) or "packages = []"}')
    try:
        sources.uv_pip("compile", *arguments, "--refresh", "-o", str(output), vllm_from_sdist=sdist)
    except tools.ToolFailed as failure:
        raise BadUsage(
            f"the packages cannot be resolved:\n{failure.message}",
            "Change [packages] in the spec. A package that has no wheel on the index can come by --wheel.",
        ) from None
    known = {package.file: package for package in preferred}
    packages = []
    for row in tomli.loads(output.read_text(encoding="utf-8"))["packages"]:
        if "archive" in row:  # One of our stubs.
            continue
        files = [row["sdist"]] if sdist else row["wheels"]
        hashes = {_file_name(each): each["hashes"].get("sha256") for each in files}
        chosen = [name for name in hashes if sdist or name in known]
        file = chosen[0] if chosen else best_wheel(list(hashes), sources.request)
        if file not in known and not hashes[file]:
            raise Failure(f"the index gives no sha256 for {file}", "Download it, and supply it with --wheel.")
        packages.append(known.get(file) or Package(row["name"], row["version"], "index", file, hashes[file]))
    return packages


def _file_name(wheel: dict[str, str]) -> str:
    return wheel.get("name") or unquote((wheel.get("url") or wheel["path"]).rpartition("/")[2])


def _stub(package: Package, folder: Path) -> Path:
    """Make a metadata-only wheel for a pinned package, so that uv resolves only its dependencies."""
    stem = f"{str(package.distribution).replace('-', '_')}-{package.version}"
    extras = sorted({*re.findall(r"""extra\s*==\s*["']([^"']+)""", "\n".join(package.requires))})
    metadata = metadata_text(str(package.distribution), package.version, package.requires, extras)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
    return path
