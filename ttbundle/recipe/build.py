"""`ttbundle build`: spec -> lock -> recipe."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.recipe import locking, writer
from ttbundle.recipe.card import licence_notice
from ttbundle.recipe.render import render
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, chown_hint
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import LAUNCHER, LOCAL_WEIGHTS, open_bundle
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.runtime.packages.store import Store
from ttbundle.runtime.supervise.origin import Watched, note_origin
from ttbundle.runtime.weights.local import Staged, local_files, stage_local
from ttbundle.runtime.weights.marker import MARKER
from ttbundle.runtime.weights.selection import is_shard, require_config
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import pinned, to_plan
from ttbundle.spec.schema import Spec
from ttbundle.spec.task import with_needed_task


@dataclass(frozen=True)
class Built:
    """A bundle that was just built, and what changed in it."""

    folder: Path
    lock: Lock
    updated: writer.Updated


def build(
    loaded: LoadedSpec,
    output: Path | None,
    store: Store,
    wheels: Sequence[str | Path] = (),
    *,
    upgrade: bool = False,
    online: bool = False,
) -> Built:
    """Build a bundle. By default a bundle's own spec is built in place, and any other in ./<name>.

    `online` says that an install or a download follows, so the build too may use the network.
    """
    folder = output or loaded.bundle or Path(loaded.spec.name)
    point_hints_at(bundle=folder)
    _require_writable(folder)
    loaded = with_needed_task(loaded, folder, ask_hub=online)
    with writer.opened(folder), ExitStack() as staging:
        # `other` guards against overwriting a different bundle. The folder's own spec needs no such check.
        other = None if loaded.bundle and loaded.bundle.samefile(folder) else writer.plan_in(folder)
        lock, files = locking.lock_for_build(loaded, folder, store, wheels, upgrade=upgrade)
        spec = pinned(loaded.spec, lock.revisions)
        if other:  # Refuse now if possible, and not after copying gigabytes.
            _require_same_bundle(
                folder, other, to_plan(spec, other.weights.files if spec.weights.path else {})
            )
        # Record the sources before copying, so that a checkpoint written during the copy counts as a change.
        watched = Watched.of(spec.adapter.code if spec.adapter else None, spec.weights.path)
        weights = _stage_weights(spec, folder / LOCAL_WEIGHTS, staging)
        plan = to_plan(spec, weights.digests)
        if other:
            _require_same_bundle(folder, other, plan)
        if loaded.bundle and not upgrade:
            _require_same_shards(loaded.bundle, spec, weights.digests)
        recipe = render(spec, plan, lock, files)
        updated = writer.update(recipe, folder, weights.swaps)
        if not loaded.bundle:
            note_origin(store, folder, loaded.lineage, recipe, watched)
    launcher_changed = any(name.startswith(f"{LAUNCHER}/") for name in updated.written)
    if launcher_changed and (bundle := open_bundle(folder, {})).installed:
        from ttbundle.runtime.packages.install import compile_launcher  # Most builds need not import this.

        compile_launcher(bundle)
    if notice := licence_notice(plan):
        say(notice)
    locking.say_unpinned(lock)
    return Built(folder, lock, updated)


def _require_same_bundle(folder: Path, old: Plan, new: Plan) -> None:
    if new.name != old.name and replace(new, name=old.name).to_bytes() != old.to_bytes():
        raise BadUsage(
            f"{folder} contains {old.name}, and this spec is {new.name}",
            "Name another folder with -o. To rename the bundle, build once with only its name changed.",
        )


def _require_same_shards(bundle: Path, spec: Spec, digests: Mapping[str, str]) -> None:
    """Refuse to rebuild from the bundle's own weights if a shard has changed, since it may be corrupt."""
    own, plan = bundle / LOCAL_WEIGHTS, writer.plan_in(bundle)
    if not (plan and spec.weights.path and Path(spec.weights.path).resolve() == own.resolve()):
        return
    for name, sha256 in plan.weights.files.items():
        if is_shard(name) and digests.get(name, sha256) != sha256:
            raise Failure(
                f"{own / name} has changed since the bundle was built, and may be damaged",
                "Restore it with `ttbundle verify --repair`, or build from the original spec. "
                "If you meant the change, add --upgrade.",
            )


def _stage_weights(spec: Spec, target: Path, staging: ExitStack) -> Staged:
    """Stage a copy of the spec's local weights, if it has any, beside `target`."""
    if not spec.weights.path:
        if (target / MARKER).exists():  # It may be the only copy, so it stays.
            say(f"{target} contains the weights of an earlier build, no longer served; you can delete it")
        return Staged({})
    source = Path(spec.weights.path)
    return staging.enter_context(stage_local(source, weights_files(spec, source), target))


def weights_files(spec: Spec, source: Path) -> list[str]:
    """List the files to take from a spec's local weights, and refuse a model that could not be served."""
    names = local_files(source)
    if not spec.weights.config_from:
        require_config(names, source)
    return names


def _require_writable(folder: Path) -> None:
    place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if place.is_dir() and not os.access(place, os.W_OK):
        raise Failure(
            f"cannot build {folder}: {place} is read-only",
            chown_hint(place) or "Name another folder with --output.",
        )
