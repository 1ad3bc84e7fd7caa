"""Making a profile's weights ready to serve. With nothing to do, it imports and reads next to nothing."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.hub import HubRef, is_commit
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.staging import staging_of
from ttbundle.runtime.bundle import (
    LOCAL_WEIGHTS,
    Bundle,
    ensure_installed,
    leave_outdated_python,
    open_bundle,
)
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, Profile
from ttbundle.runtime.weights.checks import (
    all_tensors,
    check_modules,
    check_shards,
    read_hub_json,
    read_model_json,
    require_tensors,
)
from ttbundle.runtime.weights.folders import Located, Place, locate, override_of, places
from ttbundle.runtime.weights.marker import Digests, read_marker
from ttbundle.runtime.weights.selection import CONFIG, is_document

_EDITABLE = (".json", ".jinja", ".txt", ".py", ".yaml", ".yml")
"""People edit these by hand. A change to any other file is more likely to be damage."""

T = TypeVar("T")


def ensure(bundle: Bundle, profile: Profile, environ: Mapping[str, str], *, accept: bool = False) -> Located:
    """Fetch and check what is needed. The folders then cannot be replaced until this process ends.

    With `accept`, changed shards are recorded as the user's own, and not refused.
    """
    override = override_of(bundle, environ)
    found = places(bundle, profile, environ)
    floats = override is not None and not is_commit(override.revision)
    if floats or not all(_complete(bundle, place) for place in found):
        _assemble(bundle, profile, environ)
        found = places(bundle, profile, environ)
    for place in found:
        _check_and_keep(bundle, place, accept)
    if profile.drafter and profile.drafter.needs_tensors:
        require_tensors(profile.drafter.needs_tensors, all_tensors(found[0].folder), found[0].source)
    return locate(bundle, profile, environ)


def _complete(bundle: Bundle, place: Place) -> bool:
    if place.folder.parent == bundle.state and staging_of(place.folder).exists():
        return False  # A kill left the weights that these replaced.
    marker = place.marker
    return bool(marker and marker.confirmed and all((place.folder / name).is_file() for name in marker.files))


def _assemble(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> None:
    """Do the work here if this host has all the files, or else under the bundle's own interpreter."""
    from ttbundle.runtime.weights.assemble import assemble
    from ttbundle.runtime.weights.gather import NeedsClient

    try:
        assemble(bundle, profile, environ, has_client=False)
    except NeedsClient:
        bundle = ensure_installed(bundle, environ)
        _with_hub_client(bundle, environ, partial(assemble, bundle, profile, dict(environ), has_client=True))


def model_config(bundle: Bundle, environ: Mapping[str, str]) -> Any:
    """Read the config.json that an installed bundle will serve, and fetch nothing else."""
    weights = bundle.plan.weights
    if ref := weights.config_from or weights.hub:
        return _with_hub_client(bundle, environ, partial(read_hub_json, ref, CONFIG))
    return read_model_json(bundle.root / LOCAL_WEIGHTS / CONFIG, LOCAL_WEIGHTS)


def _with_hub_client(bundle: Bundle, environ: Mapping[str, str], work: Callable[[], T]) -> T:
    """Do some work in the bundle's own Python, as this one may have no huggingface_hub."""
    from ttbundle.runtime.base.download import certificates
    from ttbundle.runtime.base.programs import in_child

    env = {"HF_XET_CACHE": str(bundle.state / ".hf/xet"), **environ}  # The user's home may be read-only.
    if ca_file := certificates(environ, bundle.venv):
        env["SSL_CERT_FILE"] = ca_file
    with in_child(work, bundle.python, env) as result:
        return result()


def _keep_private(copy: Path, original: Path, names: Iterable[str]) -> None:
    """Close a copy's files to whoever has lost the right to read their originals since it was made."""
    for name in names:
        with suppress(OSError):
            mode, allowed = (copy / name).stat().st_mode, (original / name).stat().st_mode | 0o700
            if mode & ~allowed and not (copy / name).is_symlink():
                (copy / name).chmod(mode & allowed)


def _check_and_keep(bundle: Bundle, place: Place, accept: bool) -> None:
    source, folder, marker = place
    keep_in_use(folder)
    if marker is None or read_marker(folder) != marker:
        raise Failure(f"the bundle was rebuilt while {folder} was being prepared", "Start it again.")
    if not isinstance(source.origin, HubRef):
        _keep_private(folder, bundle.root / source.local_folder, marker.files)
    digests = Digests.of(bundle.state, folder, marker).remember()
    if not marker.confirmed:
        check_modules(folder, digests, folder, "Start it once where the Hub can be reached, to fetch that.")
        say(f"{folder} is not confirmed to be all of {source}. It is checked once the Hub can be reached.")
    edits = {
        name: sha256 for name, sha256 in digests.items() - marker.digests.items() if not is_document(name)
    }
    if not edits:
        return
    remedy = "`ttbundle verify BUNDLE --repair` restores the originals."
    check_shards(folder, digests, folder, remedy)
    binary = {name: sha256 for name, sha256 in edits.items() if not name.endswith(_EDITABLE)}
    if accept:
        replace(marker, accepted=binary).write(folder)
    elif refused := sorted(name for name, _ in binary.items() - marker.accepted.items()):
        command = f"{shlex.quote(str(bundle.root / 'prepare_model_dir.py'))} --accept-changes"
        raise Failure(
            f"{', '.join(refused)} in {folder} changed since the weights were checked, and may be damaged",
            f"{remedy} If you meant the change, run {command}",
        )
    say(f"Using your changes to {', '.join(sorted(edits))} in {folder}. {remedy}")


def main(root: Path, argv: Sequence[str]) -> int:
    """Run prepare_model_dir.py."""
    import argparse

    parser = argparse.ArgumentParser(
        prog="prepare_model_dir.py", description="Fetch and check the weights, and print their folder."
    )
    parser.add_argument(
        "--profile",
        default=os.environ.get("TTBUNDLE_PROFILE") or DEFAULT_PROFILE,
        help="whose drafter to fetch too (default: %(default)s)",
    )
    parser.add_argument(
        "--accept-changes", action="store_true", help="serve the shards that you changed, as they are now"
    )
    options = parser.parse_args(argv)
    point_hints_at(bundle=root)
    bundle = open_bundle(root, os.environ)
    leave_outdated_python(bundle, os.environ)
    print(
        ensure(
            bundle, bundle.plan.profile(options.profile), os.environ, accept=options.accept_changes
        ).model_dir
    )
    return 0
