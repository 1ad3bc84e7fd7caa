"""Removing the packages and weights of earlier versions, once a bundle's servers no longer use them."""

from collections.abc import Collection
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, as_failure
from ttbundle.runtime.base.locks import is_in_use, not_in_use
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.base.staging import clear_staging, discard
from ttbundle.runtime.bundle import STATE_DIR, Bundle, open_bundle, side_environments
from ttbundle.runtime.packages.install import remove_environment
from ttbundle.runtime.weights.folders import places, prepared_folders
from ttbundle.runtime.weights.marker import (
    Digests,
    files_in,
    read_weights_memo,
    weights_lock,
    write_weights_memo,
)

_REPLACED = "replaced"
"""The memo that names the folders of weights which a restart has taken out of service."""


def remove_leftovers(bundle: Bundle, replaced: Collection[str]) -> None:
    """Remove what neither the bundle, a server nor a rollback needs. `replaced` are folders of weights."""
    try:
        _remove(open_bundle(bundle.root, {STATE_DIR: str(bundle.state)}), replaced)  # Read the bundle afresh.
    except (Failure, OSError) as error:
        say(f"What earlier versions have left could not all be removed: {as_failure(error).message}")


def _remove(bundle: Bundle, replaced: Collection[str]) -> None:
    root = bundle.root
    for venv in side_environments(root):
        if venv != bundle.venv and not is_in_use(venv):
            remove_environment(venv)
            say(f"Removed {venv}, the packages of an earlier version")
    # In a separate state, another bundle may need the same weights.
    if bundle.state == root and (replaced or read_weights_memo(root, _REPLACED)):
        with weights_lock(root):
            names = {*read_weights_memo(root, _REPLACED), *(Path(folder).name for folder in replaced)}
            write_weights_memo(root, _REPLACED, dict.fromkeys(sorted(names)))
            left = [name for name in sorted(names) if not _remove_weights(bundle, root / name)]
            write_weights_memo(root, _REPLACED, dict.fromkeys(left))


def _remove_weights(bundle: Bundle, folder: Path) -> bool:
    """Remove a folder of weights, or return False if it is still needed. The user's edits are saved first."""
    profiles = bundle.plan.profiles.values()
    if is_in_use(folder) or any(
        place.folder == folder for each in profiles for place in places(bundle, each, {})
    ):
        return False
    if marker := prepared_folders(bundle).get(folder):
        with not_in_use(folder):
            known, recorded = Digests.of(bundle.state, folder, marker).known, marker.digests
            discard(folder, bundle.root, lambda: not_ours(folder, files_in(folder), recorded, known=known))
        say(f"Removed {folder}, the weights of an earlier version")
    clear_staging(folder)
    return True
