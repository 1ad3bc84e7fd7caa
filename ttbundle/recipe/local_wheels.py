"""Which wheels a bundle carries: those of `--wheel`, else the spec's, else the host's."""

import os
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages.names import name_in_wheel, name_of, provided_by
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.packages.wheels import choose, describe_wheel
from ttbundle.runtime.targets import target_for
from ttbundle.spec.adapter import MAX_PARSED
from ttbundle.spec.host_config import config_path, host_wheels
from ttbundle.spec.resolve import model_name
from ttbundle.spec.schema import Spec
from ttbundle.spec.values import NAME, is_remote, parse_git

Wheels = dict[Package, Path]
_SDISTS = (".tar.gz", ".tgz", ".zip")
_IMPORT = re.compile(r"^(?:from|import) ((?:[\w.]+(?: as \w+)?, *)*\w+)", re.MULTILINE)
"""Matches the modules of an import. `ast` would fail on an adapter that needs a newer Python than ours."""


@dataclass(frozen=True)
class WheelFinder:
    """Turns sources into wheel files, building those that are not wheels yet."""

    store: Store
    request: Request
    pins: Sequence[Package]
    """The wheels in earlier lock files, which record each git ref's commit and each wheel's source."""

    def given(self, options: Iterable[str]) -> Wheels:
        """Return the wheels of `--wheel [NAME=]SOURCE` options."""
        wheels: Wheels = {}
        for text in options:
            named = None if os.path.exists(text) else re.fullmatch(rf"({NAME})=(?P<source>.+)", text)  # noqa: PTH110
            name, source = (name_of(named[1]), named["source"]) if named else (None, text)
            # A shell does not expand ~ after NAME=.
            package, path = self._find(name, os.path.expanduser(source))  # noqa: PTH111
            if package.distribution in distributions(wheels):
                raise BadUsage(f"--wheel gives {package.distribution} twice", "Give each package once.")
            wheels[replace(package, given=True)] = path
        return wheels

    def named(self, sources: Mapping[str, str], skip: Collection[str]) -> Wheels:
        """Return the wheels of a [packages.wheels] table, except those in `skip` and those on the Hub."""
        return dict(
            self._find(name, source)
            for name, source in sources.items()
            if name not in skip and not source.startswith("hf://")
        )

    def _find(self, name: str | None, source: str) -> tuple[Package, Path]:
        package, path = self._from_git(name, source) if is_remote(source) else self._from_path(name, source)
        _require_name(name, package, source)
        # bundle.toml names only the built wheel, so carry its source over from the earlier lock file.
        known = next((each for each in self.pins if each.sha256 == package.sha256), None)
        if known and not package.source_sha256:
            package = replace(
                package, commit=known.commit, source_sha256=known.source_sha256, git_source=known.git_source
            )
        return package, path

    def _from_git(self, name: str | None, source: str) -> tuple[Package, Path]:
        from ttbundle.recipe.from_source import from_git

        if not source.startswith("git+"):
            raise BadUsage(
                f"--wheel cannot fetch {redact(source)}",
                "Write a repository as git+URL@REF, and put an hf:// source in [packages.wheels].",
            )
        try:
            parsed = parse_git(source)
        except ValueError as error:
            raise BadUsage(f"--wheel {redact(source)} {error}") from None
        return from_git(name, parsed, self.store, self.request, self.pins)

    def _from_path(self, name: str | None, source: str) -> tuple[Package, Path]:
        path = Path(source)
        if not source or not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113
            raise BadUsage(
                f"--wheel names {redact(source)!r}, which is neither a file nor a folder",
                "Give a wheel, an sdist, a folder or git+URL@REF.",
            )
        if wheel := _ready_wheel(name, path, self.request):
            return describe_wheel(wheel, "local", wheel.name, self.request), wheel
        from ttbundle.recipe.from_source import from_folder, from_sdist

        if path.is_file():
            return from_sdist(path, self.store, self.request)
        return from_folder(name, path, self.store, self.request)


def check_source(name: str, path: Path, request: Request) -> None:
    """Run the build's checks on a local source, as far as they need no network and write nothing."""
    from ttbundle.recipe import from_source

    if wheel := _ready_wheel(name, path, request):
        _require_name(name, describe_wheel(wheel, "local", wheel.name, request), str(path))
    else:
        from_source.check(name, path)


def _ready_wheel(name: str | None, path: Path, request: Request) -> Path | None:
    """Return `path` if it is a wheel, or the wheel of `name` in that folder, or None if it needs building."""
    if path.is_file():
        return None if path.name.endswith(_SDISTS) else path
    names = {str(file): name_in_wheel(file.name) for file in path.glob("*.whl")}
    if name and name in {*names.values(), *map(provided_by, names.values())}:
        return Path(choose(name, names, str(path), request))
    return None


def _require_name(name: str | None, package: Package, source: str) -> None:
    if name not in (None, package.name, package.distribution):
        raise BadUsage(f"{redact(source)} gives {package.name}, not {name}", "Fix the name or the source.")


def distributions(packages: Iterable[Package]) -> set[str]:
    """Return the names under which these packages are installed."""
    return {package.distribution or package.name for package in packages}


def with_host_sources(spec: Spec, wheels: Wheels) -> Spec:
    """Add to a spec the sources from config.toml for the packages that it needs and does not yet have."""
    path = config_path(os.environ)
    sources = host_wheels(path, set(_missing(spec, wheels)))
    for name, source in sources.items():
        say(f"Taking {name} from {redact(source)}, as {path} says")
    packages = spec.packages.model_copy(update={"wheels": spec.packages.wheels | sources})
    return spec.model_copy(update={"packages": packages})


def require_model_code(spec: Spec, wheels: Wheels) -> None:
    """Refuse a spec with no source for its model's code, and say which model name that code will see."""
    missing = _missing(spec, wheels)
    # What a wheel on the Hub contains is not known before it is fetched.
    unknown = any(source.startswith("hf://") for source in spec.packages.wheels.values())
    if (modules := ", ".join(f"`{each}`" for each in missing.values() if each)) and not unknown:
        lines = "".join(f'\n  {name} = "SOURCE"' for name in missing)
        raise BadUsage(
            f"{spec.name} needs {modules}, the model's code, which is on no index, and has no source for it",
            f"Give --wheel SOURCE, or put this in {config_path(os.environ)}:\n  [wheels]{lines}\n"
            "A SOURCE is a wheel, a folder or git+URL@REF[#subdirectory=DIR]. See docs/supported-models.md.",
        )
    needed = target_for(spec.target.kind).needed_wheels(_adapter_imports(spec))
    if any(needed.values()) and not spec.weights.model_name:
        say(f"The model's code will know it as {model_name(spec)}; weights.model_name changes that")


def _missing(spec: Spec, wheels: Wheels) -> dict[str, str]:
    """Return the target's `needed_wheels` that no source supplies, by package name or by module."""
    supplied = {*distributions(wheels), *spec.packages.wheels}
    needed = target_for(spec.target.kind).needed_wheels(_adapter_imports(spec))
    return {
        name: module
        for name, module in needed.items()
        if name not in supplied
        and not (module and any(_has_module(path, module) for path in wheels.values()))
    }


def _has_module(wheel: Path, module: str) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(name.startswith((f"{module}/", f"{module}.py")) for name in archive.namelist())


def _adapter_imports(spec: Spec) -> set[str] | None:
    """Return the external modules that the adapter imports at top level, or None if there is no adapter."""
    if not spec.adapter:
        return None
    imports = {re.split(r"[.:]", spec.adapter.main_class)[0]}
    if not spec.adapter.code:
        return imports
    code = Path(spec.adapter.code)
    for file in filter(Path.is_file, code.glob("*.py")):
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            for modules in _IMPORT.findall(text.read(MAX_PARSED)):
                imports.update(re.findall(r"(?:^|,) *(\w+)", modules))
    return imports - {path.stem for path in code.iterdir()}
