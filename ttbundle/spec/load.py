"""Reading a spec, and those that it extends, from disk."""

import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import tomli

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hub import split_hub
from ttbundle.runtime.base.secrets import has_secret
from ttbundle.runtime.base.tables import Key, Table, at, merged, nested_items, split, without
from ttbundle.runtime.bundle import SPEC, is_bundle
from ttbundle.runtime.bundle.plan import UNNAMED
from ttbundle.runtime.packages.names import name_of, provided_by
from ttbundle.runtime.targets import DEFAULT_KIND
from ttbundle.spec.adapter import syntax_problems
from ttbundle.spec.catalog import CATALOG, catalog
from ttbundle.spec.paths import absolute_source, inline_files, local_paths, path_problems
from ttbundle.spec.problems import InvalidSpec, Problem, near_miss
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked, unset_problems
from ttbundle.spec.schema import FORMAT, Spec
from ttbundle.spec.values import NAME, WrittenFloat

# ruff: noqa: PTH111, PTH112, PTH113 - Path raises for an unknown user and for a name that is too long

MAX_BYTES = 256 * 1024
MAX_NESTING = 24
MAX_LINEAGE = 8
_OF_THE_WEIGHTS = ("name", "description", "task", "weights", "lora", "serve.served_model_name")
_OF_THE_TARGET = ("target", "packages", "adapter", "drafter", "profiles")


@dataclass(frozen=True)
class LoadedSpec:
    """A checked spec, and the files that it came from."""

    spec: Spec
    """Its local paths are absolute."""
    lineage: tuple[Path, ...]
    """This file first, then what it extends."""
    in_catalog: bool

    @property
    def bundle(self) -> Path | None:
        """The bundle whose own bundle.toml this is."""
        path = self.lineage[0]
        return Path(_shown(path.parent)) if path.name == SPEC and is_bundle(path.parent) else None


def names_a_model(source: str) -> bool:
    """Return whether an argument that may name a spec, a bundle or a model is meant as a model."""
    with suppress(ValueError):
        return not _find(source, Path())
    # A mistyped path should not send anyone to the Hub.
    is_path = source.endswith(".toml") or source.startswith((".", "/", "~"))
    return os.path.isdir(source) or ("/" in source and not is_path)


def load_spec(ref: str) -> LoadedSpec:
    """Load a catalog name or a file. InvalidSpec lists all that is wrong with it."""
    try:
        first = _find(ref, Path())
    except ValueError as error:
        raise BadUsage(
            f"{ref} {error}", "See `ttbundle list`, or draft a spec with `ttbundle init`."
        ) from None
    layers = _read_lineage(first)
    data: Table = {}
    problems: list[Problem] = []
    for path, layer in reversed(layers.items()):
        found = unset_problems(layer.get("unset", ()), data, ("unset",))
        problems += [replace(problem, file=_shown(path)) for problem in found]
        data = _inherited(data, layer)
    unshipped = list(inline_files(data, lambda key: _origin(key, data, layers).parent))
    spec, faults = checked(data)
    faults += [*unshipped, *path_problems(data, {fault.key for fault in faults})]
    faults += syntax_problems(spec) if spec else ()
    problems += [replace(fault, file=_shown(_origin(fault.key, data, layers))) for fault in faults]
    if problems or not spec:
        raise InvalidSpec(problems)
    # Round-trip through TOML, which puts a table's values before its subtables. With the keys in that
    # order from the start, a rebuild from the bundle's own bundle.toml gives the same bytes.
    spec = Spec.model_validate(tomli.loads(dump_toml(spec.written())))
    return LoadedSpec(spec, tuple(layers), first.parent == CATALOG)


def _inherited(parent: Table, child: Table) -> Table:
    """Merge `child` over `parent`, without the keys that it unsets or that suit other weights or hardware."""
    dropped = [*child.get("unset", ())]
    if any(_differs(at(parent, key), at(child, key)) for key in (("weights", "repo"), ("weights", "path"))):
        dropped += _OF_THE_WEIGHTS
    if _differs(at(parent, ("target", "kind")) or DEFAULT_KIND, at(child, ("target", "kind"))):
        dropped += _OF_THE_TARGET
    kept = without(parent, map(split, dropped))
    # The parent's code is known to work with the generic model name, so keep that name with other weights.
    if at(parent, ("weights", "model_name")) == UNNAMED and "weights.model_name" not in dropped:
        kept = merged(kept, {"weights": {"model_name": UNNAMED}})
    return merged(kept, without(child, [("extends",), ("unset",)]))


def _differs(old: object, new: object) -> bool:
    return new is not None and new != old


def _find(ref: str, folder: Path) -> Path:
    # A catalog name wins over a folder, because `build qwen36` creates a folder named qwen36.
    path = folder / os.path.expanduser(ref)
    if os.path.isfile(path):
        return path.resolve()
    if ref in catalog():
        return catalog()[ref]
    if os.path.isfile(path / SPEC):
        return (path / SPEC).resolve()
    if os.path.isdir(path):
        raise ValueError("is a folder, and not a bundle; name a TOML file")
    nearby = [each.name for each in folder.glob("*.toml")]
    raise ValueError(f"is neither a file nor in the catalog{near_miss(ref, [*catalog(), *nearby])}")


def _read_lineage(path: Path) -> dict[Path, Table]:
    layers = {path: _read(path)}
    while (parent := layers[path].get("extends")) is not None:
        try:
            above = _find(parent, path.parent)
        except ValueError as error:
            raise _invalid(path, ("extends",), f"names {parent}, which {error}") from None
        if above in layers:
            raise _invalid(path, ("extends",), f"leads back to {_shown(above)}, in a circle")
        if len(layers) == MAX_LINEAGE:
            raise _invalid(path, ("extends",), f"makes a chain of more than {MAX_LINEAGE} files")
        path = above
        layers[path] = _read(path)
    return layers


def read_toml(path: Path, newest_format: int) -> Table:
    """Read a spec or config.toml, within limits of size and depth."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise _invalid(path, (), f"is larger than {MAX_BYTES // 1024} KiB, too large for a file of settings")
    try:
        layer = tomli.loads(content.decode("utf-8-sig"), parse_float=WrittenFloat)
        if any(len(key) > MAX_NESTING for key, _ in nested_items(layer)):
            raise RecursionError
    except UnicodeDecodeError:
        raise _invalid(path, (), "is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise _invalid(path, (), f"is not valid TOML: {error}{_lookalike(error)}") from None
    except RecursionError:
        raise _invalid(path, (), f"nests tables or lists more than {MAX_NESTING} deep") from None
    if isinstance(version := layer.get("format"), int) and version > newest_format:
        raise _invalid(
            path, ("format",), f"is newer than {newest_format}, which this ttbundle reads; upgrade it"
        )
    return layer


def _read(path: Path) -> Table:
    layer = read_toml(path, FORMAT)
    unset = layer.get("unset", [])
    if not isinstance(layer.get("extends", ""), str):
        raise _invalid(path, ("extends",), "must be one catalog name or path, in quotes")
    if not isinstance(unset, list) or not all(isinstance(key, str) for key in unset):
        raise _invalid(path, ("unset",), 'must be a list of keys, such as ["env.NAME"]')
    _normalise(layer, path.parent)
    return layer


def _lookalike(error: ValueError) -> str:
    """Return a hint if the character at a TOML error is not ASCII, such as a pasted curly quote."""
    found = error.doc[error.pos : error.pos + 1] if isinstance(error, tomli.TOMLDecodeError) else ""
    return "" if found.isascii() else f"; retype the {unicodedata.name(found, 'character').lower()} there"


def _normalise(layer: Table, folder: Path) -> None:
    """Normalise a file's names and make its paths absolute, in place, so that files can be merged."""
    if layer.get("format") == 1 and isinstance(layer.get("weights"), dict):
        layer["weights"].setdefault("model_name", UNNAMED)
    if isinstance(wheels := at(layer, ("packages", "wheels")), dict):
        named = {
            name_of(name) if re.fullmatch(NAME, name) else name: source for name, source in wheels.items()
        }
        layer["packages"]["wheels"] = {provided_by(name) or name: source for name, source in named.items()}
    for name in ("kind", "arch"):
        if isinstance(text := at(layer, ("target", name)), str):
            layer["target"][name] = text.lower()
    for key, text in local_paths(layer, folder):
        at(layer, key[:-1])[key[-1]] = absolute_source(text, folder)
    if isinstance(text := at(layer, ("weights", "repo")), str) and not has_secret(text):
        # A value that does not parse as a repo is left unchanged, for the schema to report.
        with suppress(ValueError):
            repo, revision, inside = split_hub(text)
            if not inside and (not revision or layer["weights"].setdefault("revision", revision) == revision):
                layer["weights"]["repo"] = repo


def _origin(key: Key, data: Table, layers: dict[Path, Table]) -> Path:
    """Return the file that sets a key, or for a missing key the file that the user named."""
    setters = [path for path, layer in layers.items() if at(layer, key) is not None]
    return setters[0] if at(data, key) is not None else next(iter(layers))


def _invalid(path: Path, key: Key, message: str) -> InvalidSpec:
    return InvalidSpec([Problem(key, message, _shown(path))])


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
