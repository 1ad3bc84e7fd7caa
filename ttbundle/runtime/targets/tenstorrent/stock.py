"""The caches that lie on disk: their sizes, who uses them, and pruning the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import caches
from ttbundle.runtime.targets.tenstorrent.cache_key import cache_key
from ttbundle.runtime.targets.tenstorrent.settings import settle


@dataclass(frozen=True)
class Stored:
    path: Path
    about: str
    mock: bool
    tensor_bytes: int
    kernel_bytes: int
    profiles: Sequence[str]
    """Those that would use it now."""
    kept_for: str
    """Why pruning leaves it; empty if nothing needs it."""
    pruned: bool = False


def take_stock(launches: Sequence[Launch], *, prune: bool) -> list[Stored]:
    """`launches` has one for each profile of a bundle."""
    found = []
    for mock in (False, True):
        each = [replace(launch, mock_mesh=mock) for launch in launches]
        folders = sorted(record.parent for record in caches.base_of(each[0]).glob(f"*/{caches.RECORD}"))
        # A profile with no mesh, as on the CPU, has no caches.
        meshed = [launch for launch in each if folders and launch.profile.mesh]
        keys = {launch.profile.name: cache_key(launch, settle(launch)) for launch in meshed}
        for folder in folders:
            profiles = [name for name, key in keys.items() if key == folder.name]
            found.append(_inspect(caches.Cache(folder), each[0], profiles, prune))
    return found


def _inspect(cache: caches.Cache, launch: Launch, profiles: Sequence[str], prune: bool) -> Stored:
    record = cache.record()
    tensors, kernels = (
        sum(status.st_size for status in caches.files_in(folder).values())
        for folder in (cache.tensors, cache.kernels)
    )
    kept_for = f"profile {', '.join(profiles)}" if profiles else _let_go(cache, launch, prune)
    pruned = prune and not kept_for
    return Stored(
        cache.folder, record["about"], launch.mock_mesh, tensors, kernels, profiles, kept_for, pruned
    )


def _let_go(cache: caches.Cache, launch: Launch, prune: bool) -> str:
    """Who else needs a cache that this bundle does not. The last of its users to prune removes it."""
    with cache.open_lock("use") as lock:
        if not caches.try_lock(lock):
            return "a running server"
        others = [owner for owner in cache.record()["bundles"] if owner != caches.owner_of(launch)]
        # In a bundle's own folder, the others are only itself before a move.
        if others and not cache.folder.is_relative_to(launch.bundle.root):
            if prune:
                cache.update(bundles=others)
            return "another bundle"
        if prune:
            # The record goes last, so that a prune that is killed can be run again.
            for part in (cache.tensors, cache.kernels, cache.folder):
                remove_tree(part)
    return ""
