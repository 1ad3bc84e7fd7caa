"""Making a profile's weights ready to serve. With nothing to do, it imports and reads next to nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hub import is_commit
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.bundle import Bundle, ensure_installed, open_bundle
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, Profile
from ttbundle.runtime.weights.edits import settle
from ttbundle.runtime.weights.folders import Located, Place, located, override_of, places
from ttbundle.runtime.weights.landing import staging_of
from ttbundle.runtime.weights.marker import read_marker
from ttbundle.runtime.weights.selection import require_mtp
from ttbundle.runtime.weights.shards import all_tensors, check_shards


def ensure(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> Located:
    """Fetch and check what is needed. The folders then cannot be replaced until this process ends."""
    override = override_of(bundle, environ)
    found = places(bundle, profile, environ)
    floats = override is not None and not is_commit(override.revision)
    if floats or not all(_complete(bundle, place) for place in found):
        _assemble(bundle, profile, environ)
        found = places(bundle, profile, environ)
    for place in found:
        _take(bundle, place)
    if profile.drafter:
        require_mtp(all_tensors(found[0].folder), found[0].source)
    return located(bundle, found)


def _complete(bundle: Bundle, place: Place) -> bool:
    if place.folder.parent == bundle.state and staging_of(place.folder).exists():
        return False  # A kill left the weights that these replaced.
    return place.marker is not None and all((place.folder / name).is_file() for name in place.marker.files)


def _assemble(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> None:
    from ttbundle.runtime.weights.assemble import assemble
    from ttbundle.runtime.weights.child import assemble_in_child
    from ttbundle.runtime.weights.gather import NeedsClient

    try:
        assemble(bundle, profile, environ, has_client=False)
    except NeedsClient:
        assemble_in_child(ensure_installed(bundle, environ), profile, environ)


def _take(bundle: Bundle, place: Place) -> None:
    folder, marker = place.folder, place.marker
    keep_in_use(folder)
    if marker is None or read_marker(folder) != marker:
        raise Failure(f"the bundle was rebuilt while {folder} was being prepared", "Start it again.")
    digests = settle(bundle.state, folder, marker)
    if edited := sorted(name for name, _ in digests.items() - marker.digests.items()):
        remedy = "`ttbundle verify --repair` restores the originals."
        check_shards(folder, digests, folder, remedy)
        say(f"Using your changes to {', '.join(edited)} in {folder}. {remedy}")


def main(root: Path, argv: Sequence[str]) -> int:
    """prepare_model_dir.py."""
    import argparse

    parser = argparse.ArgumentParser(
        prog="prepare_model_dir.py", description="Fetch and check the weights, and print their folder."
    )
    parser.add_argument(
        "--profile",
        default=os.environ.get("TTBUNDLE_PROFILE") or DEFAULT_PROFILE,
        help="whose drafter to fetch too (default: %(default)s)",
    )
    name = parser.parse_args(argv).profile
    bundle = open_bundle(root, os.environ)
    print(ensure(bundle, bundle.plan.profile(name), os.environ).model_dir)
    return 0
