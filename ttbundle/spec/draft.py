"""Drafting a spec from a model's config, commit and licence."""

from __future__ import annotations

import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.targets.tenstorrent.mesh import parse_mesh
from ttbundle.spec.problems import InvalidSpec
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked
from ttbundle.spec.tables import Table, at
from ttbundle.spec.values import split_hub

_CONFIG = "config.json"
_CPU_CACHE_BYTES = 1 << 30
_UNSURE_CONTEXT = 2048
_TENSTORRENT_CONTEXT = 32768
_TENSTORRENT_NOTES = """
# The plugin and the model's code are on no index. Name their wheels here, or give them by --wheel.
# [packages.wheels]
# vllm-tt-plugin = "./wheels"
# tt-metal-models = "./wheels"

# Leave this out if the plugin already knows the model.
# [adapter]
# arch = {arch}
# main_class = "my_module:MyModel"
# code = "./adapter"
"""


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
            name = safe_name(name[:56]) + ("-tt" if mesh else "-cpu")
    text = draft(name, weights, config, mesh)
    output = output or Path(f"{name}.toml")
    if os.path.lexists(output):
        raise BadUsage(f"{output} already exists", "Choose another file with -o.")
    write_atomic(output, text.encode())
    return output


def draft(name: str, weights: Table, config: Table, mesh: str | None) -> str:
    inner = config.get("text_config")
    language = config | inner if isinstance(inner, dict) else config
    context = _size(language, "max_position_embeddings", "n_positions", "seq_length") or _UNSURE_CONTEXT
    data: Table = {"name": name, "weights": {key: value for key, value in weights.items() if value}}
    notes = ""
    if mesh:
        shape = parse_mesh(mesh)
        if not shape.arch:
            raise BadUsage(f"{shape.name} names no architecture", "Give a mesh by name, such as P150x2.")
        data["target"] = {"kind": "tenstorrent", "arch": shape.arch, "mesh": shape.name}
        # vLLM's own defaults for these two fail on the plugin.
        data["serve"] = {"max_num_seqs": 32, "block_size": 64}
        data["serve"]["max_model_len"] = min(context, _TENSTORRENT_CONTEXT)
        notes = _TENSTORRENT_NOTES.format(arch=json.dumps(str(at(config, ("architectures", 0)) or "")))
    else:
        data["target"] = {"kind": "cpu"}
        data["serve"] = {"max_model_len": min(context, _cpu_context(language))}
    if problems := checked(data)[1]:
        raise InvalidSpec(problems)
    return dump_toml(data) + notes


def safe_name(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-._")[:64].rstrip("-._") or "model"


def _cpu_context(config: Table) -> int:
    """The longest context, as a power of two, whose 16-bit keys and values fit the CPU's cache."""
    layers = _size(config, "num_hidden_layers", "n_layer", "num_layers")
    heads = _size(config, "num_attention_heads", "n_head")
    width = _size(config, "head_dim") or _size(config, "hidden_size", "n_embd") // (heads or 1)
    per_token = 2 * 2 * layers * (_size(config, "num_key_value_heads") or heads) * width
    if not per_token:
        return _UNSURE_CONTEXT
    # vLLM keeps a block of the cache for itself.
    return 1 << max(_CPU_CACHE_BYTES * 9 // 10 // per_token, 1).bit_length() - 1


def _size(config: Table, *keys: str) -> int:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)


def _from_folder(folder: Path) -> tuple[Table, Table]:
    if not (folder / _CONFIG).is_file():
        raise BadUsage(f"{folder} has no {_CONFIG}", "Name the folder that `save_pretrained` wrote.")
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    front = text.partition("\n---")[0] if text.startswith("---") else ""
    licence = re.search(r"^license:[\s\"'-]*([\w.+-]+)", front, re.MULTILINE | re.ASCII)
    return {"license": licence and licence[1]}, _read_config(folder / _CONFIG, str(folder))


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
    with tempfile.TemporaryDirectory() as scratch:
        hub.download(ref, _CONFIG, Path(scratch, _CONFIG))
        config = _read_config(Path(scratch, _CONFIG), str(ref))
    return {"repo": ref.repo, "revision": ref.revision, "license": hub_licence(info)}, config


def hub_licence(info: dict[str, Any]) -> str | None:
    tags = [str(tag).removeprefix("license:") for tag in info.get("tags") or () if "license:" in str(tag)]
    stated = [at(info, ("cardData", "license")), *tags]
    return next(
        (each for each in stated if isinstance(each, str) and re.fullmatch(r"\w[\w.+-]*", each)), None
    )


def _read_config(path: Path, owner: str) -> Table:
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise BadUsage(f"the {_CONFIG} of {owner} is not a JSON object", "Mend it, or save the model again.")
    return config
