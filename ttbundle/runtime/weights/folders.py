"""Which folders contain a profile's weights. Nothing here writes or needs the network."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.hub import HubRef, is_commit
from ttbundle.runtime.base.locks import is_in_use
from ttbundle.runtime.bundle import LOCAL_LORA, LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.weights.marker import Digests, Marker, read_marker, read_weights_memo
from ttbundle.runtime.weights.selection import is_document

MODEL_DIR = "model-dir"
DRAFTER_DIR = "drafter-dir"
LORA_DIR = "lora-dir"
FOLDERS = (MODEL_DIR, *(f"{name}-{'[0-9a-f]' * 12}" for name in (MODEL_DIR, DRAFTER_DIR, LORA_DIR)))
"""The names that we give to folders of weights. A user's `model-dir.bak` is not among them."""
REVISION = "TT_MODEL_WEIGHTS_REVISION"
COMMITS = "commits"
"""The memo that maps `repo@branch` to the commit that it last named."""


class Source(NamedTuple):
    """Everything that determines a prepared folder's content. Every revision is a commit."""

    origin: HubRef | Mapping[str, str]
    """A Hub repo, or the sha256 of each file in the bundle's own `local_folder`."""
    config_from: HubRef | None = None
    lora: str = ""
    """The name of the LoRA adapter that this is, if it is one."""

    @property
    def local_folder(self) -> str:
        """Name where the bundle keeps a source that is not on the Hub."""
        return f"{LOCAL_LORA}/{self.lora}" if self.lora else LOCAL_WEIGHTS

    @property
    def identity(self) -> str:
        """Return the digest that identifies this source in a folder's marker."""
        origin = str(self.origin) if isinstance(self.origin, HubRef) else dict(self.origin)
        return digest_of([origin, str(self.config_from or "")])

    def __str__(self) -> str:
        return str(self.origin) if isinstance(self.origin, HubRef) else f"the bundle's {self.local_folder}/"


class Located(NamedTuple):
    """Where a profile's weights are, and how far they are prepared."""

    model_dir: Path
    weights_id: str
    """Identifies the content of `model_dir` and `lora_dirs`, edits included. It is final once `ready`."""
    drafter_dir: Path | None
    ready: bool
    """Everything is there, and checked."""
    drafter_id: str | None = None
    fetched: bool = False
    """Everything is there. After a copy this is true before `ready` is."""
    revision: str | None = None
    """The commit that is served, or the branch until that is resolved. None if local or unconfirmed."""
    lora_dirs: Mapping[str, Path] = {}
    """Each LoRA adapter's folder, by its name."""
    notes: Sequence[str] = ()
    """Warnings about these weights, for the caller to show to the user."""


class Place(NamedTuple):
    """The folder that contains a source, or that is to contain it."""

    source: Source
    folder: Path
    marker: Marker | None
    """None while the folder does not contain this source."""


def side_folder(identity: str) -> str:
    """Name the folder for a model's weights when `model-dir` is taken by others."""
    return f"{MODEL_DIR}-{identity[:12]}"


def override_of(bundle: Bundle, environ: Mapping[str, str]) -> HubRef | None:
    """Return the revision that the environment asks for in place of the spec's, if any."""
    revision, hub = environ.get(REVISION, "").strip(), bundle.plan.weights.hub
    if not revision:
        return None
    if hub is None:
        raise BadUsage(f"{REVISION} is set, but {bundle.plan.name} has local weights", f"Unset {REVISION}.")
    return HubRef(hub.repo, revision)


def at_last_commit(bundle: Bundle, ref: HubRef) -> HubRef:
    """Return `ref` at the commit that it last resolved to for this bundle, or unchanged if none is noted."""
    if not is_commit(ref.revision):
        for base in (bundle.state, bundle.root):
            if commit := read_weights_memo(base, COMMITS).get(str(ref)):
                return HubRef(ref.repo, commit)
    return ref


def prepared_folders(bundle: Bundle) -> dict[Path, Marker]:
    """Find every folder of weights in the state and in the bundle, for whichever profile or revision."""
    folders = [
        folder
        for base in (bundle.state, bundle.root)
        for pattern in FOLDERS
        for folder in sorted(base.glob(pattern))
    ]
    markers = {folder: read_marker(folder) for folder in (*folders, bundle.root / LOCAL_WEIGHTS)}
    return {folder: marker for folder, marker in markers.items() if marker}


def _place_if_in(folder: Path, source: Source) -> Place | None:
    marker = read_marker(folder)
    return Place(source, folder, marker) if marker and marker.identity == source.identity else None


def _place(bundle: Bundle, source: Source, names: list[str]) -> Place:
    """Choose the folder among `names` that contains `source`, or else the one where it is to go."""
    for name in names:
        if place := _place_if_in(bundle.state / name, source):
            return place
    if bundle.state == bundle.root:
        return Place(source, bundle.state / names[-1 if is_in_use(bundle.state / names[0]) else 0], None)
    for name in (*names, LOCAL_WEIGHTS):
        place = _place_if_in(bundle.root / name, source)
        if place and place.marker and all((place.folder / file).exists() for file in place.marker.files):
            return place
    # A separate state may be shared, so what is in model-dir/ there may be another bundle's.
    taken = os.path.lexists(bundle.state / names[0])
    return Place(source, bundle.state / names[-1 if taken else 0], None)


def places(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> list[Place]:
    """Return the model's place, then the drafter's if there is one, then each LoRA adapter's."""
    weights = bundle.plan.weights
    base = weights.config_from and at_last_commit(bundle, weights.config_from)
    own = Source(at_last_commit(bundle, weights.hub) if weights.hub else weights.files, base)
    override = override_of(bundle, environ)
    model = Source(at_last_commit(bundle, override), base) if override else own
    sibling = side_folder(model.identity)
    found = [_place(bundle, model, [MODEL_DIR, sibling] if model == own else [sibling])]
    if profile.drafter:
        drafter = Source(at_last_commit(bundle, profile.drafter.weights))
        found.append(_place(bundle, drafter, [f"{DRAFTER_DIR}-{drafter.identity[:12]}"]))
    for name, adapter in bundle.plan.lora.items():
        source = Source(at_last_commit(bundle, adapter.hub) if adapter.hub else adapter.files, lora=name)
        found.append(_place(bundle, source, [f"{LORA_DIR}-{source.identity[:12]}"]))
    return found


def locate(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> Located:
    """Say where a profile's weights are or will be, without hashing any large file."""
    model, *others = found = places(bundle, profile, environ)
    ids, fetched, ready = zip(*(_inspect(bundle.state, place) for place in found), strict=True)
    lora_ids = {place.source.lora: id_ for place, id_ in zip(found, ids, strict=True) if place.source.lora}
    origin = None if model.marker and model.marker.from_cache_alone else model.source.origin
    return Located(
        model_dir=model.folder,
        weights_id=digest_of([ids[0], lora_ids]) if lora_ids else ids[0],
        drafter_dir=others[0].folder if profile.drafter else None,
        drafter_id=ids[1] if profile.drafter else None,
        lora_dirs={place.source.lora: place.folder for place in others if place.source.lora},
        fetched=all(fetched),
        ready=all(ready),
        revision=origin.revision if isinstance(origin, HubRef) else None,
        notes=[
            f"{folder} is not confirmed to be all of {source}. It is checked once the Hub can be reached."
            for source, folder, marker in found
            if marker and not marker.confirmed
        ],
    )


def _inspect(state: Path, place: Place) -> tuple[str, bool, bool]:
    """Return the id of a place's content, whether all of it is there, and whether all of it is hashed."""
    source, marker = place.source, place.marker
    if not isinstance(source.origin, HubRef):
        source = source._replace(origin=_served(source.origin))
    if marker is None:  # Untouched weights have the id of their source, which is known before any fetch.
        return source.identity, False, False
    digests = Digests.of(state, place.folder, marker)
    edits = _served(dict(digests.hash_small().items() - marker.digests.items()))
    pristine = digest_of(_served(marker.digests)) if marker.by_content else source.identity
    fetched = marker.files.keys() <= digests.present.keys()
    ready = fetched and digests.known.keys() == digests.present.keys()
    return digest_of([pristine, edits]) if edits else pristine, fetched, ready


def _served(digests: Mapping[str, str]) -> dict[str, str]:
    """Leave out the documents, so that a new README does not invalidate the tensor cache."""
    return {name: sha256 for name, sha256 in digests.items() if not is_document(name)}
