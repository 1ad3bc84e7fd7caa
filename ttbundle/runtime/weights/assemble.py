"""Laying out a folder of weights, and mending one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import remove_tree
from ttbundle.runtime.base.hub import HubFile, HubRef
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.weights.edits import settle, survey
from ttbundle.runtime.weights.folders import (
    COMMITS,
    MODEL_DIR,
    Place,
    override_of,
    pinned,
    places,
    prepared_folders,
)
from ttbundle.runtime.weights.gather import Suppliers, Wanted, gather
from ttbundle.runtime.weights.hub_cache import HubCaches, hub_caches
from ttbundle.runtime.weights.landing import land, staging_of
from ttbundle.runtime.weights.marker import Marker, read_marker
from ttbundle.runtime.weights.notes import read_note, write_note, writing
from ttbundle.runtime.weights.selection import (
    CONFIG,
    INDEX,
    OVERLAY,
    is_shard,
    read_index,
    require_config,
    require_mtp,
    serving_files,
)
from ttbundle.runtime.weights.shards import all_tensors, check_shards


def _suppliers(bundle: Bundle, environ: Mapping[str, str], has_client: bool) -> Suppliers:
    unmarked: dict[Path, Marker | None] = dict.fromkeys(
        (bundle.state / MODEL_DIR, bundle.root / LOCAL_WEIGHTS)
    )
    return Suppliers(hub_caches(bundle, environ), unmarked | dict(prepared_folders(bundle)), has_client)


def assemble(bundle: Bundle, profile: Profile, environ: Mapping[str, str], *, has_client: bool) -> None:
    """Bring the profile's folders up to date. With no client, raise NeedsClient where one is needed."""
    with writing(bundle.state):
        _pin(bundle, profile, environ, _suppliers(bundle, environ, has_client))
        for position, place in enumerate(places(bundle, profile, environ)):
            suppliers, is_model = _suppliers(bundle, environ, has_client), position == 0
            if place.marker is None:
                _lay_out(bundle, place, suppliers, is_model, needs_mtp=is_model and bool(profile.drafter))
            elif missing := survey(bundle.state, place.folder, place.marker).missing:
                _mend(bundle, place.folder, place.marker, missing, suppliers)
                say(f"Restored {', '.join(missing)} in {place.folder}")
            elif place.folder.parent == bundle.state:
                remove_tree(staging_of(place.folder))
            if is_model and profile.drafter:
                require_mtp(all_tensors(place.folder), place.source)


def repair(bundle: Bundle, folder: Path, names: Collection[str], environ: Mapping[str, str]) -> list[Path]:
    """Restore just these files of a prepared folder, and remove those of them that it should not have.

    Returns where the files that were there have been saved. It needs huggingface_hub in this interpreter.
    """
    with writing(bundle.state):
        marker = read_marker(folder)
        if marker is None:
            raise Failure(
                f"{folder} has no record of its files", "Run prepare_model_dir.py to lay it out again."
            )
        return _mend(bundle, folder, marker, names, _suppliers(bundle, environ, has_client=True))


def _pin(bundle: Bundle, profile: Profile, environ: Mapping[str, str], suppliers: Suppliers) -> None:
    """Turn branches and tags into commits. An override follows its branch; the spec's are pinned once."""
    weights, override = bundle.plan.weights, override_of(bundle, environ)
    drafter = profile.drafter.weights if profile.drafter else None
    for ref in (override or weights.hub, weights.config_from, drafter):
        if ref is None or hub.is_commit(ref.revision):
            continue
        last = pinned(bundle, ref)
        if last != ref and ref != override:
            continue
        suppliers.require_client()
        try:
            commit = hub.resolve_commit(ref)
        except Failure as failure:
            known = last.revision if last != ref else suppliers.caches.commit(ref)
            if known is None:
                raise
            commit = known
            say(f"Using {commit}, which {ref} last named on this host ({failure.message})")
        write_note(bundle.state, COMMITS, read_note(bundle.state, COMMITS) | {str(ref): commit})


def _lay_out(bundle: Bundle, place: Place, suppliers: Suppliers, is_model: bool, *, needs_mtp: bool) -> None:
    source, folder, staging = place.source, place.folder, staging_of(place.folder)
    with not_in_use(folder):
        if isinstance(source.origin, HubRef):
            offered = _listing(source.origin, suppliers, "model" if is_model else "drafter")
        else:
            offered = _local_listing(bundle, source.origin)
        if source.config_from:
            base = _listing(source.config_from, suppliers, "config")
            require_config(base, source.config_from)
            offered |= {name: base[name] for name in OVERLAY if name in base}
        require_config(offered, source)
        index = None
        if INDEX in offered:
            gather([offered[INDEX]], staging, suppliers)
            index = read_index((staging / INDEX).read_bytes(), source)
            if needs_mtp:  # Known before tens of gigabytes are fetched.
                require_mtp(index, source)
        names = serving_files(offered, index, source)
        marker = Marker(source.identity, gather([offered[name] for name in names], staging, suppliers))
        check_shards(staging, names, source, "It was published that way: choose another revision.")
        old = read_marker(folder)
        land(folder, marker, settle(bundle.state, folder, old) if old else {})
        settle(bundle.state, folder, marker, marker.digests)


def _local_listing(bundle: Bundle, digests: Mapping[str, str]) -> dict[str, Wanted]:
    paths = {name: bundle.root / LOCAL_WEIGHTS / name for name in digests}
    return {
        name: Wanted(HubFile(name, path.stat().st_size if path.exists() else 0, digests[name]), None)
        for name, path in paths.items()
    }


def _listing(ref: HubRef, suppliers: Suppliers, role: str) -> dict[str, Wanted]:
    files = suppliers.caches.tree(ref)
    if files is None:
        suppliers.require_client()
        try:
            files = hub.list_files(ref)
        except Failure:
            files = suppliers.caches.snapshot(ref)
            if not _suffices(ref, files, suppliers.caches, role):
                raise
            say(f"The Hub gave no list of {ref}: using the files in this host's Hub cache")
    return {file.path: Wanted(file, ref) for file in files}


def _suffices(ref: HubRef, files: Collection[HubFile], caches: HubCaches, role: str) -> bool:
    """Whether a cached snapshot can stand in for the Hub's listing. It may be half of a download."""
    names = {file.path for file in files}
    if role == "config":
        return CONFIG in names
    if role == "drafter":
        return CONFIG in names and any(map(is_shard, names))
    # Without its generation config a model would start, with the wrong stop tokens and sampling defaults.
    # A snapshot that has the repo's README was not filtered, so that there the repo has none.
    defaults = "generation_config.json"
    return (
        any(map(is_shard, names))
        and any(name.startswith("tokenizer") for name in names)
        and (bool(names & {defaults, "README.md"}) or caches.known_absent(ref, defaults))
    )


def _mend(
    bundle: Bundle, folder: Path, marker: Marker, names: Collection[str], suppliers: Suppliers
) -> list[Path]:
    staging = staging_of(folder)
    wanted = [
        Wanted(HubFile(name, entry.size, entry.sha256), entry.hub)
        for name, entry in marker.files.items()
        if name in names
    ]
    with not_in_use(folder):
        restored = gather(wanted, staging, suppliers)
        saved = save_aside(folder, [name for name in names if (folder / name).is_file()], folder.parent)
        for name in names:
            if name in restored:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        remove_tree(staging)
        settle(bundle.state, folder, marker, {name: entry.sha256 for name, entry in restored.items()})
    return saved
