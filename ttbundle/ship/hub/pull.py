"""Fetching one commit of a recipe. All of it is checked before the folder changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ttbundle.recipe import writer
from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.hub import HubFile, HubRef
from ttbundle.runtime.bundle import LOCK, PLAN
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES
from ttbundle.runtime.packages.store import Store
from ttbundle.ship.hub.listing import CARD, remote_listing

_REMEDY = "Nothing was changed. Ask its author to run `ttbundle push` again, or pull an earlier commit."


@dataclass(frozen=True)
class Pulled:
    """What a pull did to the folder."""

    repo: str
    commit: str
    bundle: Path
    downloaded: Sequence[str]
    saved: Sequence[Path]


def pull(ref: HubRef, folder: Path | None, store: Store) -> Pulled:
    """Fetch the recipe at `ref` into `folder`, which by default is named after the repo."""
    folder = (folder or Path(ref.repo.rpartition("/")[2])).absolute()
    ref = HubRef(ref.repo, hub.resolve_commit(ref))
    remote = {file.path: file for file in hub.list_files(ref)}
    if RECIPE_FILES not in remote:
        raise Failure(
            f"{ref} holds no bundle that ttbundle pushed",
            "`ttbundle import` reads a tt-model bundle, and `ttbundle init` starts from a model's weights.",
        )
    point_hints_at(bundle=folder)
    with writer.opened(folder), store.in_use() as scratch:
        files = _gather(ref, remote, folder, scratch)
        writer.require_name(folder, read_plan(files[PLAN]).name, str(ref))
        read_lock(files[LOCK])
        downloaded = sorted(name for name, path in files.items() if path == scratch / name)
        updated = writer.update(files, folder, save_wheels=True)
    return Pulled(ref.repo, ref.revision, folder, downloaded, updated.saved)


def _gather(ref: HubRef, remote: Mapping[str, HubFile], folder: Path, scratch: Path) -> dict[str, Path]:
    listed = remote_listing(ref, remote, scratch)
    for name in (PLAN, LOCK, *listed):
        if name not in remote or name not in listed:
            raise Failure(f"{ref} lacks {name}", _REMEDY)
    here = {name: sha256 for name in listed if (sha256 := remote[name].check(folder / name))}
    fetched = hub.fetch_all({scratch / name: (ref, remote[name]) for name in listed if name not in here})
    for name, expected in listed.items():
        # The Hub's own editor and `tt-model publish` rewrite the card, and nothing runs it.
        if (here.get(name) or fetched[scratch / name]) != expected and name != CARD:
            raise Failure(f"{name} in {ref} is not the file that was pushed", _REMEDY)
    return {name: (folder if name in here else scratch) / name for name in listed}
