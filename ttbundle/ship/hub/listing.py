"""A recipe's list of files, whether it lies on this host or on the Hub."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hub import HubFile, HubRef, split_hub
from ttbundle.runtime.bundle.recipe_files import PENDING, RECIPE_FILES, read_recipe_files

CARD = "README.md"
ADAPTERS = "vllm_models/"
# Nothing else travels, so no list can reach the state, the environment or a file of the user's.
_RECIPE = re.compile(
    r"(\.ttbundle|vllm_models|wheels)/.+|run\.sh|install\.sh|prepare_model_dir\.py"
    r"|bundle\.(toml|lock)|tt_kernel_manifest\.json|README\.md"
)


def read_listing(root: Path, where: object) -> dict[str, str]:
    """Return the sha256 of each file of a recipe, and refuse a list that names anything else."""
    files = read_recipe_files(root)
    for name in files:
        ours = name == RECIPE_FILES or name.startswith(PENDING)
        if ours or not (stays_inside(name) and _RECIPE.fullmatch(name)):
            raise Failure(
                f"{RECIPE_FILES} in {where} lists {name!r}, which is no part of a recipe",
                "Make the bundle again with `ttbundle build`.",
            )
    return files


def remote_listing(ref: HubRef, remote: Mapping[str, HubFile], scratch: Path) -> dict[str, str]:
    """Fetch and read the list of the recipe in a repo."""
    hub.fetch(ref, remote[RECIPE_FILES], scratch / RECIPE_FILES)
    try:
        return read_listing(scratch, ref)
    except Failure as failure:
        raise Failure(
            failure.message.replace(str(scratch), str(ref)),
            "Upgrade ttbundle, or have the author delete the bundle's files from the repo and push again.",
        ) from None


def repo_ref(text: str) -> HubRef:
    """Read the REPO argument of `push` and `pull`."""
    with suppress(ValueError):
        repo, revision, inside = split_hub(text)
        if not inside:
            return HubRef(repo, revision or "main")
    raise BadUsage(
        "REPO does not name a Hub repo", "Give org/name, org/name@revision, or the repo's address."
    )
