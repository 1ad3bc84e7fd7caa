"""Which folders hold a profile's weights. Nothing here writes or needs the network."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hub import HubRef, is_commit
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.weights.edits import content_id, survey
from ttbundle.runtime.weights.marker import Marker, Source, read_marker
from ttbundle.runtime.weights.notes import read_note

MODEL_DIR = "model-dir"
DRAFTER_DIR = "drafter-dir"
OVERRIDE = "TT_MODEL_WEIGHTS_REVISION"
COMMITS = "commits"
"""The note that maps `repo@branch` to the commit that it last named."""


class Located(NamedTuple):
    model_dir: Path
    weights_id: str
    """Identifies the content of `model_dir`, the user's edits included. It is final once `ready`."""
    drafter_dir: Path | None
    ready: bool
    """Everything is there, and checked."""
    drafter_id: str | None = None
    fetched: bool = False
    """Everything is there. After a copy this holds before `ready` does."""
    revision: str | None = None
    """The commit that is served, or the branch until that is resolved. None for local weights."""


class Place(NamedTuple):
    source: Source
    folder: Path
    marker: Marker | None
    """None while the folder does not hold this source."""


def override_of(bundle: Bundle, environ: Mapping[str, str]) -> HubRef | None:
    revision, hub = environ.get(OVERRIDE, "").strip(), bundle.plan.weights.hub
    if not revision:
        return None
    if hub is None:
        raise BadUsage(f"{OVERRIDE} is set, but {bundle.plan.name} has local weights", f"Unset {OVERRIDE}.")
    return HubRef(hub.repo, revision)


def pinned(bundle: Bundle, ref: HubRef) -> HubRef:
    """`ref` at the commit that it last named here, if it ever did."""
    if not is_commit(ref.revision):
        for base in (bundle.state, bundle.root):
            if commit := read_note(base, COMMITS).get(str(ref)):
                return HubRef(ref.repo, commit)
    return ref


def prepared_folders(bundle: Bundle) -> dict[Path, Marker]:
    """Every folder of weights in the state and in the bundle, whichever profile or revision it is for."""
    folders = [
        folder
        for base in (bundle.state, bundle.root)
        for pattern in (f"{MODEL_DIR}*", f"{DRAFTER_DIR}*")
        for folder in sorted(base.glob(pattern))
    ]
    markers = {folder: read_marker(folder) for folder in (*folders, bundle.root / LOCAL_WEIGHTS)}
    return {folder: marker for folder, marker in markers.items() if marker}


def _holding(folder: Path, source: Source) -> Place | None:
    marker = read_marker(folder)
    return Place(source, folder, marker) if marker and marker.identity == source.identity else None


def _place(bundle: Bundle, source: Source, names: list[str]) -> Place:
    """The folder among `names` that holds `source`, or else the one where it is to go."""
    for name in names:
        if place := _holding(bundle.state / name, source):
            return place
    if bundle.state == bundle.root:
        return Place(source, bundle.state / names[0], None)
    for name in (*names, LOCAL_WEIGHTS):
        place = _holding(bundle.root / name, source)
        if place and place.marker and all((place.folder / file).exists() for file in place.marker.files):
            return place
    # A separate state may be shared, so what is in model-dir/ there may be another bundle's.
    taken = os.path.lexists(bundle.state / names[0])
    return Place(source, bundle.state / names[-1 if taken else 0], None)


def places(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> list[Place]:
    """The model's place, then the drafter's if there is one."""
    weights = bundle.plan.weights
    base = weights.config_from and pinned(bundle, weights.config_from)
    own = Source(pinned(bundle, weights.hub) if weights.hub else weights.files, base)
    override = override_of(bundle, environ)
    model = Source(pinned(bundle, override), base) if override else own
    sibling = f"{MODEL_DIR}-{model.identity[:12]}"
    found = [_place(bundle, model, [MODEL_DIR, sibling] if model == own else [sibling])]
    if profile.drafter:
        drafter = Source(pinned(bundle, profile.drafter.weights))
        found.append(_place(bundle, drafter, [f"{DRAFTER_DIR}-{drafter.identity[:12]}"]))
    return found


def locate(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> Located:
    return located(bundle, places(bundle, profile, environ))


def located(bundle: Bundle, found: list[Place]) -> Located:
    surveys = [survey(bundle.state, place.folder, place.marker) if place.marker else None for place in found]
    ids = [
        content_id(place.source.identity, seen.edits if seen else {})
        for place, seen in zip(found, surveys, strict=True)
    ]
    model, *drafter = found
    return Located(
        model_dir=model.folder,
        weights_id=ids[0],
        drafter_dir=drafter[0].folder if drafter else None,
        drafter_id=ids[1] if drafter else None,
        fetched=all(seen and not seen.missing for seen in surveys),
        ready=all(seen and not seen.missing and not seen.unread for seen in surveys),
        revision=model.source.origin.revision if isinstance(model.source.origin, HubRef) else None,
    )
