"""Uploading a recipe in one commit, so that the repo contains the old bundle or the new one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError

from ttbundle.recipe.card import model_card
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubFile, HubRef, is_commit
from ttbundle.runtime.base.hub.client import NotOnHub, endpoint, files_at, hub_errors, repo_info
from ttbundle.runtime.base.hub.transfers import fetch
from ttbundle.runtime.base.secrets import is_secret_file
from ttbundle.runtime.bundle import ADAPTERS, CARD, METADATA, Bundle
from ttbundle.runtime.bundle.code import code_in
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, recipe_files_bytes
from ttbundle.runtime.packages.additions import additions_in
from ttbundle.ship.hub.card import has_marks, merged_card
from ttbundle.ship.hub.pull import read_listing, remote_listing, repo_ref

_SILENT_SECONDS = 300
_REBUILD = "Run `ttbundle build` again, with any change made in the spec. It saves your edits aside."


class Pushed(NamedTuple):
    """What a push did to the repo."""

    repo: str
    commit: str
    url: str
    private: bool
    uploaded: Sequence[str]
    deleted: Sequence[str]
    edited: Sequence[str]
    """Adapter files that were pushed as they have been edited in the bundle."""


def push(bundle: Bundle, repo: str, *, private: bool | None = None) -> Pushed:
    """Upload a bundle's recipe. With `private` None, a new repo is private and an old one stays as it is."""
    if is_commit((ref := repo_ref(repo)).revision):
        raise BadUsage(f"cannot push to a commit: {ref}", "Name the repo, or one of its branches.")
    _require_portable(bundle)
    listed = read_listing(bundle.root, bundle.root)
    digests = _current_digests(bundle.root, listed)
    edited = [name for name in listed if digests[name] != listed[name]]
    if not get_token():
        raise Failure(
            "you are not logged in to the Hub", "Run `hf auth login`, or set HF_TOKEN to a write token."
        )
    if added := additions_in(bundle):
        say(f"Not pushing what you added to venv/ by hand: {', '.join(added)}")

    with TemporaryDirectory() as temporary, hub_errors(ref):
        get_session().timeout = _SILENT_SECONDS  # By default, a stalled upload never times out.
        scratch, info = Path(temporary), _open_repo(ref)
        head, remote = files_at(HubRef(ref.repo, str(info["sha"])))
        was_private = bool(info.get("private"))
        previous = _previous_files(head, remote, listed, scratch)
        if CARD in remote:
            fetch(head, remote[CARD], scratch / CARD)
        on_hub, local = _card_in(scratch), _card_in(bundle.root)
        # Merge in the local card if it was edited, or if it came from a pull and this repo has no card.
        travels = CARD in edited or (not on_hub and has_marks(local))
        card = merged_card(model_card(bundle.plan, bundle.lock), on_hub, local if travels else "")
        write_atomic(scratch / CARD, card.encode())
        write_atomic(
            scratch / RECIPE_FILES, recipe_files_bytes(digests | {CARD: sha256_file(scratch / CARD)})
        )

        paths = {name: bundle.root / name for name in listed}
        paths |= {name: scratch / name for name in (CARD, RECIPE_FILES)}
        changed = {name: at for name, at in paths.items() if not (name in remote and remote[name].check(at))}
        deleted = sorted(name for name in previous if name in remote and name not in paths)
        private = was_private if private is None else private
        # Make the repo private before the upload, or public after it, so that a failure exposes nothing.
        if private and not was_private:
            HfApi().update_repo_settings(ref.repo, private=True)
        commit = _commit(ref, head.revision, changed, deleted) if changed or deleted else head.revision
        if was_private and not private:
            HfApi().update_repo_settings(ref.repo, private=False)
    url, adapters = f"{endpoint()}/{ref.repo}", [name for name in edited if name != CARD]
    return Pushed(ref.repo, commit, url, private, sorted(changed), deleted, adapters)


def _card_in(folder: Path) -> str:
    return (folder / CARD).read_text("utf-8-sig", "replace") if (folder / CARD).exists() else ""


def _require_portable(bundle: Bundle) -> None:
    plan = bundle.plan
    if plan.weights.hub is None:
        raise BadUsage(
            f"{plan.name} has local weights, and a push carries only the recipe",
            "Upload them with `hf upload` and set weights.repo, or ship the folder with `ttbundle pack`.",
        )
    if local := [name for name, adapter in plan.lora.items() if not adapter.hub]:
        raise BadUsage(
            f"the LoRA adapter {local[0]} is local, and a push publishes no weights",
            "Upload it with `hf upload` and name that repo under [lora], or ship it with `ttbundle pack`.",
        )
    floating = {str(ref) for ref, _ in plan.hub_sources if not is_commit(ref.revision)}
    if unpinned := sorted({*floating, *bundle.lock.unpinned.values()}):
        raise BadUsage(
            f"{plan.name} has sources that are not pinned: {', '.join(unpinned)}",
            "Run `ttbundle lock` on a host that reaches them and build again, or give wheels with --wheel.",
        )


def _current_digests(root: Path, listed: Mapping[str, str]) -> dict[str, str]:
    """Hash the recipe's files. Only the adapter and the card may have been edited since the build."""
    digests = {}
    for name, built in listed.items():
        path = root / name
        if not path.is_file() or path.resolve() != path:
            raise Failure(f"{path} is missing, or is reached through a link", _REBUILD)
        digests[name] = sha256_file(path)
        authors = name == CARD or (name.startswith(f"{ADAPTERS}/") and path.name != METADATA)
        if digests[name] != built and not authors:
            raise Failure(f"{path} has changed since it was built", _REBUILD)
        if (digests[name] != built or name.startswith(f"{ADAPTERS}/")) and is_secret_file(path):
            raise BadUsage(
                f"{path} contains a token or a key, and a push would publish it",
                "Take it out of that file, and have the code read it from the environment.",
            )
    for path in code_in(root / ADAPTERS).values() if (root / ADAPTERS).is_dir() else ():
        if str(path.relative_to(root)) not in listed:
            raise Failure(
                f"{path} is not part of the recipe, so the pushed adapter would lack it",
                "Move it to the spec's adapter.code folder and build again, or delete it.",
            )
    return digests


def _open_repo(ref: HubRef) -> dict[str, object]:
    try:
        return repo_info(ref)
    except NotOnHub:
        if ref.revision != "main":
            raise
    HfApi().create_repo(ref.repo, private=True, exist_ok=True)
    return repo_info(ref)


def _previous_files(
    head: HubRef, remote: Mapping[str, HubFile], listed: Mapping[str, str], scratch: Path
) -> Mapping[str, str]:
    """List the files of the previous push. Any other file in the repo is its author's, and is kept."""
    if RECIPE_FILES in remote:
        return remote_listing(head, remote, scratch)
    if taken := [
        name for name in remote if name != CARD and (name in listed or name.startswith(f"{ADAPTERS}/"))
    ]:
        raise Failure(
            f"{head.repo} contains files that ttbundle did not push, such as {taken[0]}",
            "Push to a new repo, or delete those files from this one first.",
        )
    return {}


def _commit(ref: HubRef, parent: str, changed: Mapping[str, Path], deleted: Sequence[str]) -> str:
    api, additions = HfApi(), [CommitOperationAdd(name, path) for name, path in changed.items()]
    try:
        # Pass an empty .gitignore, or the Hub silently drops whatever the repo's own matches.
        api.preupload_lfs_files(
            ref.repo, additions, revision=ref.revision, gitignore_content="#\n", free_memory=False
        )
        return api.create_commit(
            ref.repo,
            [*additions, *map(CommitOperationDelete, deleted)],
            commit_message="Update the bundle",
            revision=ref.revision,
            parent_commit=parent,
        ).oid
    except HfHubHTTPError as error:
        if error.response.status_code == 412:
            raise Failure(f"{ref} changed during the push, and nothing was written", "Push again.") from None
        raise
    except (ValueError, RuntimeError) as error:  # How the client reports bad metadata and a failed upload.
        raise Failure(f"the push to {ref} failed: {error}", "The repo is unchanged.") from None
