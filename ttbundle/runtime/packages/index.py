"""Layer 2: pin packages from the Python package index, with uv."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.layout import add_to_store
from ttbundle.runtime.packages.names import ON_NO_INDEX, name_of, provided_by
from ttbundle.runtime.packages.sources import Sources
from ttbundle.runtime.packages.wheels import best_wheel, requirements_in


def pin_vllm(sources: Sources) -> Package:
    """Pin vLLM alone, with what it needs on this target."""
    request = sources.request
    (package,) = _compile(sources, {"": [request.vllm]}, (), alone=True)
    root = sources.unpack([package], sources.scratch)[package]
    (metadata,) = root.glob(f"{request.site_packages}/*.dist-info/METADATA")
    requires = tuple(requirements_in(metadata.read_bytes()))
    package = replace(package, provides=provided_by(package.name), requires=requires)
    add_to_store(sources.store, package, request, root)  # The install need not download it again.
    return package


def resolve(sources: Sources, pinned: Sequence[Package], preferred: Sequence[Package]) -> list[Package]:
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
    packages = _compile(sources, inputs, preferred)
    named = set(map(name_of, request.requirements))
    cuda = [each.name for each in packages if _is_cuda(each) and each.name not in named]
    # A target that takes PyTorch from the index wants the libraries that it brings.
    if cuda and any(each.provides == "torch" for each in pinned):
        raise BadUsage(
            f"a requirement or wheel brings in CUDA, which this target cannot use: {', '.join(cuda)}",
            "Choose its CPU build. To install these anyway, name each in packages.requirements.",
        )
    return packages


def _is_cuda(package: Package) -> bool:
    """NVIDIA's libraries take gigabytes. Its pure-Python packages are harmless."""
    return package.name.startswith(("nvidia-", "cuda-")) and not package.file.endswith("-any.whl")


def _compile(
    sources: Sources, inputs: dict[str, Sequence[str]], preferred: Sequence[Package], *, alone: bool = False
) -> list[Package]:
    """Have uv pin `inputs`, which are the lines of a file for each option. vLLM is pinned `alone`."""
    import tomli

    folder, arguments = sources.folder(), ["--no-deps"] * alone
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
    """A wheel with metadata alone, through which uv sees a package that it must not choose itself."""
    stem = f"{str(package.distribution).replace('-', '_')}-{package.version}"
    headers = ["Metadata-Version: 2.1", f"Name: {package.distribution}", f"Version: {package.version}"]
    headers += [f"Provides-Extra: {extra}" for extra in _extras(package.requires)]
    headers += [f"Requires-Dist: {text}" for text in package.requires]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(headers) + "\n")
    return path


def _extras(requires: Iterable[str]) -> list[str]:
    return sorted(
        {extra for text in requires for extra in re.findall(r"""extra\s*==\s*["']([^"']+)""", text)}
    )
