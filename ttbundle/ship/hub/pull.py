"""Fetching the recipe at one commit of a Hub repo. Everything is checked before the folder changes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ttbundle.recipe import writer
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.hub import HubFile, HubRef, split_hub
from ttbundle.runtime.base.hub.client import files_at
from ttbundle.runtime.base.hub.transfers import fetch, fetch_all
from ttbundle.runtime.bundle import CARD, LOCK, PLAN, open_bundle
from ttbundle.runtime.bundle.lockfile import read_lock
from ttbundle.runtime.bundle.plan import read_plan
from ttbundle.runtime.bundle.recipe_files import PENDING, REBUILD, RECIPE_FILES, read_recipe_files
from ttbundle.runtime.packages.install import compile_launcher
from ttbundle.runtime.packages.store import open_store

# The only paths that a recipe may list, so that a pull cannot overwrite the state, venv/ or the user's files.
_RECIPE = re.compile(
    r"(\.ttbundle|vllm_models|wheels)/.+|run\.sh|install\.sh|prepare_model_dir\.py"
    r"|bundle\.(toml|lock)|tt_kernel_manifest\.json|README\.md"
)
_REMEDY = "Nothing was changed. Ask its author to run `ttbundle push` again, or pull an earlier commit."


class Pulled(NamedTuple):
    """What a pull did to the folder."""

    repo: str
    commit: str
    bundle: Path
    downloaded: Sequence[str]
    saved: Sequence[Path]


def pull(repo: str, folder: Path | None, environ: Mapping[str, str]) -> Pulled:
    """Fetch the recipe in a repo into `folder`, which by default is named after it."""
    ref = repo_ref(repo)
    folder = (folder or Path(ref.repo.rpartition("/")[2])).absolute()
    ref, remote = files_at(ref)
    if RECIPE_FILES not in remote:
        raise Failure(
            f"{ref} contains no bundle that ttbundle pushed",
            "`ttbundle import` reads a tt-model bundle, and `ttbundle init` starts from a model's weights.",
        )
    point_hints_at(bundle=folder)
    with writer.opened(folder), open_store(environ).in_use() as scratch:
        files = _gather(ref, remote, folder, scratch)
        writer.require_name(folder, read_plan(files[PLAN]).name, str(ref))
        read_lock(files[LOCK])
        downloaded = sorted(name for name, path in files.items() if path == scratch / name)
        updated = writer.update(files, folder, save_wheels=True)
    if (bundle := open_bundle(folder, {})).installed:
        compile_launcher(bundle)
    return Pulled(ref.repo, ref.revision, folder, downloaded, updated.saved)


def _gather(ref: HubRef, remote: Mapping[str, HubFile], folder: Path, scratch: Path) -> dict[str, Path]:
    listed = remote_listing(ref, remote, scratch)
    for name in (PLAN, LOCK, *listed):
        if name not in remote or name not in listed:
            raise Failure(f"{ref} lacks {name}", _REMEDY)
    here = {name: sha256 for name in listed if (sha256 := remote[name].check(folder / name))}
    fetched = fetch_all({scratch / name: (ref, remote[name]) for name in listed if name not in here})
    for name, expected in listed.items():
        # The card may differ: the Hub's editor and `tt-model publish` rewrite it, and it is never run.
        if (here.get(name) or fetched[scratch / name]) != expected and name != CARD:
            raise Failure(f"{name} in {ref} is not the file that was pushed", _REMEDY)
    return {name: (folder if name in here else scratch) / name for name in listed}


def read_listing(root: Path, where: object) -> dict[str, str]:
    """Return the sha256 of each file of a recipe, and refuse a list that names anything else."""
    files = read_recipe_files(root)
    for name in files:
        ours = name == RECIPE_FILES or name.startswith(PENDING)
        if ours or not (stays_inside(name) and _RECIPE.fullmatch(name)):
            raise Failure(f"{RECIPE_FILES} in {where} lists {name!r}, which is no part of a recipe", REBUILD)
    return files


def remote_listing(ref: HubRef, remote: Mapping[str, HubFile], scratch: Path) -> dict[str, str]:
    """Fetch and read the list of the recipe in a repo."""
    fetch(ref, remote[RECIPE_FILES], scratch / RECIPE_FILES)
    try:
        return read_listing(scratch, ref)
    except Failure as failure:
        raise Failure(
            failure.message.replace(str(scratch), str(ref)),
            "Upgrade ttbundle, or have the author delete the bundle's files from the repo and push again.",
        ) from None


def repo_ref(text: str) -> HubRef:
    """Read the REPO argument of `push` and `pull`."""
    with suppress(ValueError):
        repo, revision, inside = split_hub(text)
        if not inside:
            return HubRef(repo, revision or "main")
    raise BadUsage(
        "REPO does not name a Hub repo", "Give org/name, org/name@revision, or the repo's address."
    )
