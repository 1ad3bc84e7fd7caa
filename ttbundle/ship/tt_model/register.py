"""Registering a bundle in tt-model's index of installed models.

`tt-model rm` deletes an entry's folder without asking, so the entry names a disposable shim. The shim
contains the bundle's path as text, and no symlink that a delete could follow.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.host import cache_home
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE

_SHIM = b"""\
#!/usr/bin/env bash
# Written by `ttbundle register`. Deleting this folder leaves the bundle as it is.
shim=${BASH_SOURCE[0]%/*}
IFS= read -r -d '' bundle < "$shim/bundle-path"
if [ ! -f "$bundle/.ttbundle/plan.json" ]; then
  printf 'error: there is no bundle at %s any more\\nRun "ttbundle register" on it where it is now.\\n' \\
    "$bundle" >&2
  exit 1
fi
# `tt-model stop` signals this process only while the shim's path is in its command line.
exec bash "$bundle/run.sh" --started-by "$shim" "$@"
"""


class Registration(NamedTuple):
    """What `register` reports."""

    id: str
    bundle: Path
    shim: Path
    replaced: str | None
    """The other folder that this id stood for until now."""


def register(bundle: Bundle, name: str | None, environ: Mapping[str, str]) -> Registration:
    """Add a bundle to tt-model's index as local/NAME, by default under its own name."""
    name = bundle.plan.name if name is None else name
    if not re.fullmatch(r"\w[\w.-]{0,95}", name, re.ASCII):
        raise BadUsage(f"{name!r} cannot be a tt-model name", "Use letters, digits, and . _ or - after them.")
    model_id, home = f"local/{name}", _data_folder(environ)
    index, shim = home / "installed.json", home / "ttbundle" / name
    profile = bundle.plan.profile(DEFAULT_PROFILE)
    with locked(home / "installed.json.lock", "waiting for tt-model to finish with its index"):
        entries = _read_index(index)
        old = entries.get(model_id)
        if old is not None and not (isinstance(old, dict) and "ttbundle" in old):
            raise Failure(f"tt-model already has a {model_id} of its own", "Choose another name with --name.")
        write_atomic(shim / "bundle-path", bytes(bundle.root))
        write_atomic(shim / "run.sh", _SHIM, 0o777)
        entries[model_id] = {
            "repo_id": model_id,
            "self_contained": True,
            "thin": True,
            "backend": "vllm",
            # `tt-model rm` deletes install_dir in newer versions, and bundle_path in older ones.
            "install_dir": str(shim),
            "bundle_path": str(shim),
            "run_script": str(shim / "run.sh"),
            "arch": profile.arch or bundle.plan.kind,
            # `tt-model curl` takes this for the model's id.
            "weights": profile.serve.get("served_model_name", bundle.plan.name),
            # This stops tt-model from checking the Hub for a newer revision.
            "pinned": True,
            "ttbundle": str(bundle.root),
        }
        # ASCII, since tt-model reads it in the locale's encoding.
        write_atomic(index, json.dumps(entries, indent=2).encode(), 0o600)
    previous = old["ttbundle"] if old and old["ttbundle"] != str(bundle.root) else None
    return Registration(model_id, bundle.root, shim, previous)


def _data_folder(environ: Mapping[str, str]) -> Path:
    cache = cache_home(environ).absolute()
    # tt-model uses its old folder only until the new one exists, so creating that would hide its models.
    former, current = cache / "tt-kernel", cache / "tt-model"
    return former if former.exists() and not current.exists() else current


def _read_index(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise Failure(f"tt-model's index, {path}, is damaged", "Fix it or move it aside, and retry.")
    return entries
