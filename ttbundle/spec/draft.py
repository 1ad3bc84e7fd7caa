"""Drafting a spec from a model's config, commit and licence."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hub import HubRef, split_hub
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.targets import DEFAULT_KIND, kinds_taking, target_for
from ttbundle.runtime.targets.interface import Target, model_size
from ttbundle.runtime.weights.checks import read_hub_json, read_model_json
from ttbundle.spec.problems import InvalidSpec
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked
from ttbundle.spec.tables import Table, at

_CONFIG = "config.json"
_UNSURE_CONTEXT = 2048


def init_spec(source: str, output: Path | None, name: str | None, mesh: str | None) -> Path:
    """Write a draft, by default to `<name>.toml`, and return where."""
    if local := os.path.isdir(source):  # noqa: PTH112 - Path raises for a name that is too long
        folder = Path(source).resolve()
        base = output.resolve().parent if output else Path.cwd()
        weights, config = _from_folder(folder)
        weights = {"path": os.path.relpath(folder, base), **weights}
    else:
        weights, config = _from_hub(source)
    if name is None:
        name = safe_name(folder.name if local else weights["repo"].partition("/")[2])
        # `build` writes to ./<name>, which must not be the weights' own folder.
        if local and Path(name).resolve() == folder:
            name = f"{safe_name(name[:56])}-{_target(mesh).suffix}"
    text = draft(name, weights, config, mesh)
    output = output or Path(f"{name}.toml")
    if os.path.lexists(output):
        raise BadUsage(f"{output} already exists", "Choose another file with -o.")
    write_atomic(output, text.encode())
    return output


def draft(name: str, weights: Table, config: Table, mesh: str | None) -> str:
    context = model_size(config, "max_position_embeddings", "n_positions", "seq_length") or _UNSURE_CONTEXT
    target = _target(mesh)
    drafted = target.draft(config, context, {"mesh": mesh} if mesh else {})
    data: Table = {
        "name": name,
        "weights": {key: value for key, value in weights.items() if value},
        "target": {"kind": target.kind, **drafted.target},
        "serve": dict(drafted.serve),
    }
    if problems := checked(data)[1]:
        raise InvalidSpec(problems)
    return dump_toml(data) + drafted.comments


def _target(mesh: str | None) -> Target:
    return target_for(kinds_taking("target.mesh")[0] if mesh else DEFAULT_KIND)


def safe_name(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-._")[:64].rstrip("-._") or "model"


def _from_folder(folder: Path) -> tuple[Table, Table]:
    if not (folder / _CONFIG).is_file():
        raise BadUsage(f"{folder} has no {_CONFIG}", "Name the folder that `save_pretrained` wrote.")
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    front = text.partition("\n---")[0] if text.startswith("---") else ""
    licence = re.search(r"^license:[\s\"'-]*([\w.+-]+)", front, re.MULTILINE | re.ASCII)
    return {"license": licence and licence[1]}, read_model_json(folder / _CONFIG, folder)


def named_repo(source: str) -> HubRef:
    """The repo meant by an argument that is not a folder."""
    with suppress(ValueError):
        repo, revision, inside = split_hub(source)
        if revision or not inside:
            return HubRef(repo, revision or "main")
    raise BadUsage(
        f"{redact(source)} is neither a folder nor a Hub repo",
        "Give a folder, org/name, or the repo's address.",
    )


def _from_hub(source: str) -> tuple[Table, Table]:
    asked = named_repo(source)
    info = hub.repo_info(asked)
    ref = HubRef(asked.repo, info["sha"])
    config = read_hub_json(ref, _CONFIG)
    return {"repo": ref.repo, "revision": ref.revision, "license": hub_licence(info)}, config


def hub_licence(info: dict[str, Any]) -> str | None:
    tags = [str(tag).removeprefix("license:") for tag in info.get("tags") or () if "license:" in str(tag)]
    stated = [at(info, ("cardData", "license")), *tags]
    return next(
        (each for each in stated if isinstance(each, str) and re.fullmatch(r"\w[\w.+-]*", each)), None
    )
