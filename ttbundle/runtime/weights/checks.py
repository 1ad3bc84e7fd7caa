"""Reading a model's JSON files and shard headers within limits, and refusing a model that is not whole."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.weights.selection import CONFIG, INDEX, is_essential, is_shard

# Within these two limits, parsing takes well under 1 GB of memory.
MAX_JSON_BYTES = 64_000_000
MAX_JSON_VALUES = 2_000_000
_MODULES = "modules.json"
_PARSED = (CONFIG, "generation_config.json", "tokenizer_config.json")
_REPLACE = "Get a whole copy of the model, or save it again."


def require_json_size(length: int, what: str) -> None:
    """Refuse JSON that is too long to parse, before it is read or downloaded."""
    if length > MAX_JSON_BYTES:
        raise Failure(f"{what} is {size(length)}, and the limit is {size(MAX_JSON_BYTES)}", _REPLACE)


def _parse(data: bytes, what: str) -> Any:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise Failure(f"{what} has more values than the limit of {MAX_JSON_VALUES:,}", _REPLACE)
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _require_content(path: Path, where: object, name: str) -> None:
    if not path.is_file():
        raise Failure(f"{name} in {where} is not a regular file, or is a broken link", _REPLACE)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise Failure(f"{name} in {where} is only a Git LFS pointer", "Run `git lfs pull` there.")
    if not start and is_essential(name) and name.endswith((".json", ".model")):
        raise Failure(f"{name} in {where} is empty", _REPLACE)


def read_model_json(path: Path, where: object, kind: type = dict) -> Any:
    """Read one of a model's JSON files within the limits. `where` names the model in a refusal."""
    what = f"{path.name} in {where}"
    _require_content(path, where, path.name)
    require_json_size(path.stat().st_size, what)
    if not isinstance(value := _parse(path.read_bytes(), what), kind):
        raise Failure(f"{what} is damaged: it is not a JSON {'object' if kind is dict else 'list'}", _REPLACE)
    return value


def read_hub_json(ref: HubRef, name: str) -> Any:
    """Fetch and read a JSON object in a repo, within the same limits."""
    from tempfile import TemporaryDirectory  # A start imports this module, and these are slow to import.

    from ttbundle.runtime.base.hub.client import find_file
    from ttbundle.runtime.base.hub.transfers import fetch

    file = find_file(ref, name)
    require_json_size(file.size, f"{name} in {ref}")
    with TemporaryDirectory() as scratch:
        fetch(ref, file, Path(scratch, name))
        return read_model_json(Path(scratch, name), ref)


def read_index(folder: Path, where: object) -> dict[str, str]:
    """Return each tensor's shard."""
    index = read_model_json(folder / INDEX, where).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise Failure(f"{INDEX} in {where} is damaged", _REPLACE)
    if strays := [name for name in set(index.values()) if not (is_shard(name) and stays_inside(name))]:
        raise Failure(
            f"{INDEX} in {where} names {strays[0]!r}, which is not a safetensors file inside the folder",
            "Fix the index, or use other weights.",
        )
    return index


def tensors_in(path: Path) -> dict[str, Any] | None:
    """Return a shard's header by tensor name, or None if it is malformed or the file's size disagrees."""
    total, what = path.stat().st_size, f"the header of {path}"
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > total:
            return None
        require_json_size(length, what)
        header = _parse(file.read(length), what)
    try:
        rows = {name: row for name, row in header.items() if name != "__metadata__"}
        end = max((row["data_offsets"][1] for row in rows.values()), default=0)
        return rows if 8 + length + end == total else None
    except (LookupError, TypeError, AttributeError):
        return None


def require_within_limits(folder: Path) -> None:
    """Refuse a model's folder whose JSON files or shard headers are too large to read."""
    for path in filter(Path.is_file, folder.glob("*")):
        if path.name in (*_PARSED, INDEX, _MODULES):
            require_json_size(path.stat().st_size, f"{path.name} in {folder}")
        elif is_shard(path.name):
            tensors_in(path)


def check_model(folder: Path, names: Collection[str], where: object, remedy: str) -> None:
    """Refuse a model with an unusable file, or without a part that its other files name."""
    for name in names:
        _require_content(folder / name, where, name)
        if name in _PARSED:
            read_model_json(folder / name, where)
    check_shards(folder, names, where, remedy)
    check_modules(folder, names, where, remedy)


def check_shards(folder: Path, names: Collection[str], where: object, remedy: str) -> None:
    """Refuse a shard that is cut short, or that lacks a tensor which the index places in it."""
    tensors: dict[str, set[str]] = {}
    for name in filter(is_shard, names):
        if (found := tensors_in(folder / name)) is None:
            raise Failure(f"{name} in {where} is not a whole safetensors file", remedy)
        tensors[name] = set(found)
    for tensor, shard in read_index(folder, where).items() if INDEX in names else ():
        if tensor not in tensors.get(shard, ()):
            raise Failure(f"{shard} in {where} lacks {tensor}, which the index places there", remedy)


def check_modules(folder: Path, names: Collection[str], where: object, remedy: str) -> None:
    """Refuse an embedding model without a layer that it names, which vLLM would skip in silence."""
    if layer := next(missing_layers(folder, names), None):
        raise Failure(
            f"{where} lacks the layer {layer}/ that {_MODULES} names, so its vectors would be wrong", remedy
        )


def missing_layers(folder: Path, names: Collection[str]) -> Iterator[str]:
    """Name the folders of those sentence-transformers layers whose files are not among `names`."""
    for module in read_model_json(folder / _MODULES, folder, list) if _MODULES in names else ():
        layer = isinstance(module, dict) and re.search(r"\.(Dense|Pooling)$", str(module.get("type")))
        if layer and (path := module.get("path")):
            has_tensors = f"{path}/model.safetensors" in names or f"{path}/pytorch_model.bin" in names
            if f"{path}/{CONFIG}" not in names or (layer[1] == "Dense" and not has_tensors):
                yield path


def all_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield each tensor of the model in a folder, with its row in its shard's header."""
    for shard in sorted(folder.glob("[!.]*.safetensors")):
        yield from (tensors_in(shard) or {}).items()


def tensor_names(folder: Path) -> Iterable[str]:
    """Name the model's tensors, from its index if it has one."""
    return read_index(folder, folder) if (folder / INDEX).exists() else dict(all_tensors(folder))


def require_tensors(group: str, tensors: Iterable[str], where: object) -> None:
    """Refuse a model without the group of tensors that its drafter builds on."""
    if not any(f".{group}." in f".{tensor}" for tensor in tensors):
        raise Failure(
            f"{where} has no {group}.* tensors, which the drafter needs",
            "Choose a profile with `drafter = false`, or weights that have them. Fine-tuning can drop them.",
        )
