"""Laying out and repairing folders of weights. A folder in use is refused, and the user's edits are saved."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import flush_tree
from ttbundle.runtime.base.hub import HubFile, HubRef, is_commit
from ttbundle.runtime.base.hub.client import repo_info
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.base.ownership import not_ours, save_aside
from ttbundle.runtime.base.staging import clear_staging, commit, staged, staging_of
from ttbundle.runtime.base.tree import link_files, make_parents
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.weights import checks
from ttbundle.runtime.weights.folders import (
    COMMITS,
    MODEL_DIR,
    Place,
    Source,
    at_last_commit,
    override_of,
    places,
    side_folder,
)
from ttbundle.runtime.weights.gather import FileSources, Wanted, gather
from ttbundle.runtime.weights.lora import adapter_files
from ttbundle.runtime.weights.marker import (
    Digests,
    MarkedFile,
    Marker,
    files_in,
    read_marker,
    read_weights_memo,
    weights_lock,
    write_weights_memo,
)
from ttbundle.runtime.weights.selection import (
    INDEX,
    OVERLAY,
    is_essential,
    is_shard,
    is_unneeded,
    require_config,
    serving_files,
)

Offered = dict[str, Wanted]


def assemble(bundle: Bundle, profile: Profile, environ: Mapping[str, str], *, has_client: bool) -> None:
    """Bring the profile's folders up to date. Raise NeedsClient if that needs the Hub without a client."""
    with weights_lock(bundle.state):
        _pin(bundle, profile, environ, FileSources(bundle, environ, has_client=has_client))
        for position, place in enumerate(places(bundle, profile, environ)):
            sources, is_model = FileSources(bundle, environ, has_client=has_client), position == 0
            needs = profile.drafter.needs_tensors if is_model and profile.drafter else ""
            if place.marker is None:
                _lay_out_anew(bundle, place, sources, is_model, needs)
            elif missing := [name for name in place.marker.files if not (place.folder / name).is_file()]:
                _restore(bundle, place.folder, place.marker, missing, sources)
                say(f"Restored {', '.join(missing)} in {place.folder}")
            if place.marker and not place.marker.confirmed:
                _confirm(bundle, place, sources)
            elif place.folder.parent == bundle.state:
                clear_staging(place.folder)
            if needs:  # Fail before the drafter is fetched.
                checks.require_tensors(needs, checks.tensor_names(place.folder), place.source)


def repair(bundle: Bundle, folder: Path, names: Collection[str], environ: Mapping[str, str]) -> None:
    """Restore just these files of a prepared folder, and remove those of them that it should not have.

    What was there is saved aside. It needs huggingface_hub in this interpreter.
    """
    with weights_lock(bundle.state):
        if (marker := read_marker(folder)) is None:
            raise Failure(
                f"{folder} has no record of its files", "Run prepare_model_dir.py to lay it out again."
            )
        _restore(bundle, folder, marker, names, FileSources(bundle, environ, has_client=True))


def _pin(bundle: Bundle, profile: Profile, environ: Mapping[str, str], sources: FileSources) -> None:
    """Resolve branches and tags to commits: the spec's only once, and an override's on every call."""
    weights, override = bundle.plan.weights, override_of(bundle, environ)
    drafter = profile.drafter.weights if profile.drafter else None
    adapters = (each.hub for each in bundle.plan.lora.values())
    for ref in (override or weights.hub, weights.config_from, drafter, *adapters):
        if ref is None or is_commit(ref.revision):
            continue
        last = at_last_commit(bundle, ref)
        if last != ref and ref != override:
            continue
        sources.require_client()
        known = last.revision if last != ref else sources.cached_commit(ref)
        try:
            found = repo_info(ref, retry=known is None)["sha"]
        except Failure as failure:
            if known is None:
                raise
            found = known
            say(f"Using {found}, which {ref} last named on this host ({failure.message})")
        write_weights_memo(
            bundle.state, COMMITS, read_weights_memo(bundle.state, COMMITS) | {str(ref): found}
        )


def _lay_out_anew(bundle: Bundle, place: Place, sources: FileSources, is_model: bool, needs: str) -> None:
    """Lay out a source as the Hub lists it. If that fails, fall back to a cache that looks complete."""
    source = place.source
    with not_in_use(place.folder), staged(place.folder, resume=True):
        try:
            offered = _offered(bundle, source, {ref: sources.listing(ref) for ref in _refs(source)})
            _lay_out(bundle, place, offered, sources, needs, confirmed=True)
        except Failure as failure:
            cached = {ref: _cached(ref, sources, is_model and ref == source.origin) for ref in _refs(source)}
            if not cached or not all(cached.values()):
                raise
            try:
                _lay_out(bundle, place, _offered(bundle, source, cached), sources, needs, confirmed=False)
            except Failure:
                raise failure from None
            say(f"Using the files of {source} that this host has ({failure.message})")


def _confirm(bundle: Bundle, place: Place, sources: FileSources) -> None:
    """Compare an unconfirmed folder with the Hub's listing, if reachable, and fetch what differs."""
    source, folder, sources.retry = place.source, place.folder, False
    if folder.parent != bundle.state:  # The bundle may be read-only, so the state gets a folder of its own.
        folder = bundle.state / folder.name
        if folder.name == MODEL_DIR and folder.exists():
            folder = folder.with_name(side_folder(source.identity))
    try:
        offered = _offered(bundle, source, {ref: sources.listing(ref) for ref in _refs(source)})
        with not_in_use(folder), staged(folder, resume=True):
            _lay_out(bundle, Place(source, folder, None), offered, sources, "", confirmed=True)
        say(f"Checked {place.folder} against the Hub. All of {source} is now in {folder}")
    except Failure as failure:
        say(f"Could not check {place.source} against the Hub: {failure.message}")


def _refs(source: Source) -> list[HubRef]:
    return [ref for ref in source if isinstance(ref, HubRef)]


def _cached(ref: HubRef, sources: FileSources, is_model: bool) -> list[HubFile]:
    """List the commit's files on this host, or none if they are plainly just part of a download."""
    listed = sources.cached_listing(ref)
    files = [f for f in listed if sources.copies(Wanted(f, ref))] if listed else [*sources.cached_files(ref)]
    names = {file.path for file in files}
    if not is_model:
        return files
    if listed:
        lacking = (file.path for file in listed if file.path not in names and not is_unneeded(file.path))
        return [] if any(is_essential(name) and not is_shard(name) for name in lacking) else files
    # Without its generation config a model would start, with the wrong stop tokens and sampling defaults.
    # A snapshot with a README was downloaded unfiltered, so if it has no such config, neither has the repo.
    defaults = "generation_config.json"
    has_defaults = names & {defaults, "README.md"} or sources.known_absent(ref, defaults)
    return files if has_defaults and any(name.startswith("tokenizer") for name in names) else []


def _offered(bundle: Bundle, source: Source, listings: Mapping[HubRef, list[HubFile]]) -> Offered:
    """List all the files that a source has, with those of `config_from` in place of the model's own."""
    if isinstance(source.origin, HubRef):
        offered = {file.path: Wanted(file, source.origin) for file in listings[source.origin]}
    else:
        offered = {}
        for name, sha256 in source.origin.items():
            path = bundle.root / source.local_folder / name
            offered[name] = Wanted(HubFile(name, path.stat().st_size if path.exists() else 0, sha256), None)
    if source.lora:
        return {name: offered[name] for name in adapter_files(offered, source)}
    if base := source.config_from:
        configs = {file.path: Wanted(file, base) for file in listings[base] if file.path in OVERLAY}
        require_config(configs, base)
        offered |= configs
    require_config(offered, source)
    return offered


def _lay_out(
    bundle: Bundle, place: Place, offered: Offered, sources: FileSources, needs: str, *, confirmed: bool
) -> None:
    """Gather the files that serving needs in the folder's next version, which is `staged`, and commit it."""
    source, folder, staging = place.source, place.folder, staging_of(place.folder)
    for name in offered.keys() & {INDEX, *OVERLAY}:
        checks.require_json_size(offered[name].file.size, f"{name} in {source}")
    index = None
    if INDEX in offered:
        gather([offered[INDEX]], staging, sources)
        index = checks.read_index(staging, source)
        if needs:  # Fail before tens of gigabytes are fetched.
            checks.require_tensors(needs, index, source)
    names = list(offered) if source.lora else serving_files(offered, index, source)

    old = read_marker(folder)
    known = Digests.of(bundle.state, folder, old).remember() if old else {}
    # Reuse the shards that the folder already has, except hard-linked ones when linking is not allowed.
    kept = {
        name: MarkedFile(known[name], offered[name].file.size, offered[name].ref)
        for name in filter(is_shard, names)
        if known.get(name, "") == offered[name].file.sha256
        and (sources.may_link or (folder / name).stat().st_nlink == 1)
    }
    entries = gather([offered[name] for name in names if name not in kept], staging, sources) | kept
    marker = Marker(source.identity, dict(sorted(entries.items())), confirmed, by_content=not confirmed)
    edits: list[str] = []
    if old and old.identity == marker.identity:  # These are the same weights, so the user's changes stay.
        # If wrong files were served under the commit's id, the tensors cached under it are wrong too.
        was_wrong = any(marker.digests.get(name, sha256) != sha256 for name, sha256 in old.digests.items())
        marker = replace(marker, by_content=was_wrong and not old.by_content, accepted=old.accepted)
        edits = not_ours(folder, files_in(folder), old.digests, marker.digests, known=known)
    seal(folder, marker, kept, edits, source)

    def theirs() -> list[str]:
        replaced = (name for name in files_in(folder) if name not in kept and name not in edits)
        return not_ours(folder, replaced, marker.digests, old.digests if old else {}, known=known)

    commit(folder, folder.parent, theirs)
    clear_staging(folder)  # The old folder shares the kept files, and removing it changes their ctimes.
    checked = {name: sha256 for name, sha256 in marker.digests.items() if name not in edits}
    Digests.of(bundle.state, folder, marker).remember(checked | {n: known[n] for n in edits if n in known})


def seal(folder: Path, marker: Marker, kept: Collection[str], edits: Collection[str], where: object) -> None:
    """Finish the `staged` version: link in the `kept` files and `edits`, check it, and write its marker."""
    staging = staging_of(folder)
    for name in set(files_in(staging)) - (marker.files.keys() - kept):
        (staging / name).unlink()
    link_files(folder, staging, list(kept))
    checks.check_model(staging, marker.files, where, "It was published that way: choose another revision.")
    for name in marker.files.keys() & edits:
        (staging / name).unlink()
    link_files(folder, staging, list(edits))
    marker.write(staging)
    if folder.is_dir():  # Keep any restriction that the owner put on group and other access.
        staging.chmod(staging.stat().st_mode & (folder.stat().st_mode | ~0o077))


def _restore(
    bundle: Bundle, folder: Path, marker: Marker, names: Collection[str], sources: FileSources
) -> None:
    wanted = [
        Wanted(HubFile(name, entry.size, entry.sha256), entry.hub)
        for name, entry in marker.files.items()
        if name in names
    ]
    with not_in_use(folder), staged(folder, resume=True) as staging:
        restored = gather(wanted, staging, sources)
        flush_tree(staging)
        make_parents(folder, list(restored))
        save_aside(folder, [name for name in names if (folder / name).is_file()], folder.parent)
        for name in names:
            if name in restored:
                (staging / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        Digests.of(bundle.state, folder, marker).remember({n: entry.sha256 for n, entry in restored.items()})
