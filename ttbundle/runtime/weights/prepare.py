"""Making a profile's weights ready to serve. With nothing to do, it imports and reads next to nothing."""

import os
import re
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.base.hub import ADDRESS, HubRef, is_commit
from ttbundle.runtime.base.hub.client import repo_info
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.staging import staging_of
from ttbundle.runtime.bundle import (
    LOCAL_WEIGHTS,
    Bundle,
    ensure_installed,
    leave_outdated_python,
    open_bundle,
)
from ttbundle.runtime.bundle.plan import Profile, profile_in
from ttbundle.runtime.weights import lora
from ttbundle.runtime.weights.checks import (
    check_modules,
    check_shards,
    read_hub_json,
    read_model_json,
    require_tensors,
    tensor_names,
)
from ttbundle.runtime.weights.folders import Located, Place, locate, override_of, places
from ttbundle.runtime.weights.marker import Digests, read_marker, read_weights_memo, write_weights_memo
from ttbundle.runtime.weights.selection import CONFIG, is_document

_EDITABLE = (".json", ".jinja", ".txt", ".py", ".yaml", ".yml")
"""People edit these by hand. A change to any other file is more likely to be damage."""
_BASES = "lora-bases"
"""The memo that caches the `lora.outline` of each LoRA adapter's base model, and when it was fetched."""
_DAY = 24 * 3600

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
        require_tensors(profile.drafter.needs_tensors, tensor_names(found[0].folder), found[0].source)
    for source, folder, _ in (place for place in found if place.source.lora):
        config = found[0].folder / CONFIG
        own = lora.outline(read_model_json(config, config.parent)) if config.exists() else {}
        base = _outline_of(lora.base_model_of(folder), bundle, environ)
        lora.require_fit(source.lora, folder, config.parent, own, base)
        lora.require_same_tokens(source.lora, folder, config.parent)
        if not any(re.match("--chat[-_]template(=|$)", word) for word in profile.args):
            lora.require_same_template(source.lora, folder, config.parent)
    return locate(bundle, profile, environ)


def _outline_of(base: str, bundle: Bundle, environ: Mapping[str, str]) -> Any:
    """Return the `lora.outline` of a LoRA adapter's base model, or {} if that is the bundle's or unknown."""
    own, address = bundle.plan.weights.hub, re.fullmatch(ADDRESS, base)
    if not address or address["repo"] != base or (own and own.repo == base):
        return {}
    known = read_weights_memo(bundle.state, _BASES)
    outline, asked_at = known.get(base, ({}, 0))
    if not outline and time.time() - asked_at > _DAY:  # A host with no network must not wait at every start.
        installed = ensure_installed(bundle, environ)
        try:
            outline = lora.outline(_with_hub_client(installed, environ, partial(_latest_config, base)))
        except Failure as failure:
            say(f"Checking the adapters for {base} by their shapes alone ({failure.message})")
        write_weights_memo(bundle.state, _BASES, known | {base: (outline, time.time())})
    return outline


def _latest_config(repo: str) -> Any:
    return read_hub_json(HubRef(repo, repo_info(HubRef(repo, "main"), retry=False)["sha"]), CONFIG)


def _complete(bundle: Bundle, place: Place) -> bool:
    if place.folder.parent == bundle.state and staging_of(place.folder).exists():
        return False  # A killed run left its staging folder, which `assemble` removes.
    marker = place.marker
    return bool(marker and marker.confirmed and all((place.folder / name).is_file() for name in marker.files))


def _assemble(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> None:
    """Run `assemble` in this process, or in the bundle's own Python if it needs the Hub."""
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
    """Remove from each copied file any group or other permission that its original no longer has."""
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
        "--profile", default=profile_in(os.environ), help="whose drafter to fetch too (default: %(default)s)"
    )
    parser.add_argument(
        "--accept-changes", action="store_true", help="serve the shards that you changed, as they are now"
    )
    options = parser.parse_args(argv)
    point_hints_at(bundle=root)
    bundle = open_bundle(root, os.environ)
    leave_outdated_python(bundle, os.environ)
    located = ensure(bundle, bundle.plan.profile(options.profile), os.environ, accept=options.accept_changes)
    for note in located.notes:
        say(note)
    print(located.model_dir)
    return 0
