"""Checks of safetensors files that read only their headers."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.weights.selection import INDEX, is_shard, read_index

_MAX_HEADER = 100_000_000
"""The safetensors library's own limit."""


def tensor_names(path: Path) -> set[str] | None:
    """None unless the file is as long as its header says."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER:
            return None
        try:
            header = json.loads(file.read(length))
            ends = {name: row["data_offsets"][1] for name, row in header.items() if name != "__metadata__"}
            whole = 8 + length + max(ends.values(), default=0) == os.fstat(file.fileno()).st_size
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
    return set(ends) if whole else None


def check_shards(folder: Path, names: Collection[str], where: object, remedy: str) -> None:
    """Refuse a shard that is cut short, or that lacks a tensor which the index places in it."""
    tensors: dict[str, set[str]] = {}
    for name in filter(is_shard, names):
        found = tensor_names(folder / name)
        if found is None:
            if (folder / name).stat().st_size < 1024 and b"git-lfs" in (folder / name).read_bytes():
                raise Failure(f"{name} in {where} is only a Git LFS pointer", "Run `git lfs pull` there.")
            raise Failure(f"{name} in {where} is not a whole safetensors file", remedy)
        tensors[name] = found
    if INDEX in names:
        for tensor, shard in read_index((folder / INDEX).read_bytes(), where).items():
            if tensor not in tensors.get(shard, ()):
                raise Failure(f"{shard} in {where} lacks {tensor}, which the index places there", remedy)


def all_tensors(folder: Path) -> set[str]:
    if (folder / INDEX).exists():
        return set(read_index((folder / INDEX).read_bytes(), folder))
    return {name for shard in folder.glob("[!.]*.safetensors") for name in tensor_names(shard) or ()}
