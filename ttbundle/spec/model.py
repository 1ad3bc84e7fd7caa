"""Reading what a draft needs to know about a model, from the Hub or a folder."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from ttbundle.runtime.base.errors import BadUsage, Failure, NeedsNetwork
from ttbundle.runtime.base.hub import HubRef, split_hub
from ttbundle.runtime.base.hub.client import NotOnHub, list_files, repo_info
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.base.tables import Table, at
from ttbundle.runtime.targets.drafting import Config, Model, model_size
from ttbundle.runtime.weights import lora
from ttbundle.runtime.weights.checks import read_hub_json, read_model_json, require_within_limits
from ttbundle.runtime.weights.selection import CONFIG, is_shard
from ttbundle.spec.values import folder_name

_CARD_HEAD = 64 * 1024
"""How much of a README.md is read. Its metadata comes first."""
_GENERATIONS = 3
"""How far back a fine-tune of a fine-tune is followed."""
_CLASS = ("architectures", 0)
_NUMBER_FORMAT = ("quantization_config", "quant_method")
_SHAPE = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def read_model(source: str) -> tuple[Model, Table]:
    """Return the model in a folder or a Hub repo, and its [weights], in which a folder's path is absolute."""
    if os.path.isdir(source):  # noqa: PTH112 - Path raises for a name that is too long
        return _from_folder(Path(source).resolve())
    return _from_hub(named_repo(source))


def require_access(ref: HubRef) -> None:
    """Fail early if this Hub login may not read a repo. Network errors are left for the download."""
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(ref.repo, CONFIG, revision=ref.revision), str):
        with suppress(NeedsNetwork):
            if any(file.path == CONFIG for file in list_files(ref, retry=False)):
                read_hub_json(ref, CONFIG)


def named_repo(source: str) -> HubRef:
    """Return the repo meant by an argument that is not a folder."""
    with suppress(ValueError):
        repo, revision, inside = split_hub(source)
        if revision or not inside:
            return HubRef(repo, revision or "main")
    raise BadUsage(
        f"{redact(source)} is neither a folder nor a Hub repo",
        "Give a folder, org/name, or the repo's address.",
    )


def hub_licence(info: dict[str, Any]) -> str | None:
    """Return the licence from a repo's Hub metadata, if it is a single word."""
    tags = [str(tag).removeprefix("license:") for tag in info.get("tags") or () if "license:" in str(tag)]
    stated = [at(info, ("cardData", "license")), at(info, ("cardData", "license", 0)), *tags]
    return next(
        (each for each in stated if isinstance(each, str) and re.fullmatch(r"\w[\w.+-]*", each, re.ASCII)),
        None,
    )


def _from_folder(folder: Path) -> tuple[Model, Table]:
    files = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    _require_whole_model(str(folder), files)
    require_within_limits(folder)
    config = read_model_json(folder / CONFIG, folder)
    info = {"cardData": _card_data(folder / "README.md")}
    # transformers records in `_name_or_path` the repo that a model was loaded from.
    parent = _parent(info) or _parent({"cardData": {"base_model": config.get("_name_or_path")}})
    bases, resembles = partial(_bases, parent, lambda: config), partial(_same_shape, lambda: config)
    model = Model(folder_name(folder), lambda: config, bases, files, resembles)
    return model, {"path": str(folder), "license": hub_licence(info)}


def _from_hub(asked: HubRef) -> tuple[Model, Table]:
    info = repo_info(asked)
    ref = HubRef(asked.repo, info["sha"])
    files = {file.path: file.size for file in list_files(ref)}
    _require_whole_model(ref.repo, files)
    if not any(map(is_shard, files)):
        raise BadUsage(
            f"{ref.repo} has no safetensors weights",
            "Name a repo that has, or convert this one with transformers' save_pretrained.",
        )
    config = cache(lambda: read_hub_json(ref, CONFIG))
    model = Model(ref.repo, config, partial(_bases, _parent(info), config), files)
    return model, {"repo": ref.repo, "revision": ref.revision, "license": hub_licence(info)}


def _require_whole_model(where: str, files: Collection[str]) -> None:
    if CONFIG in files:
        return
    if lora.CONFIG in files:
        raise BadUsage(
            f"{where} is a LoRA adapter, not a whole model",
            f"Draft a spec for the base model that its {lora.CONFIG} names, with `ttbundle init`, and add:\n"
            f"  [lora]\n  tuned = {json.dumps(where, ensure_ascii=False)}\n"
            f"For Tenstorrent cards, {lora.MERGE}.",
        )
    if any(name.endswith(".gguf") for name in files):
        raise BadUsage(
            f"{where} contains GGUF files, which a bundle cannot serve", "Name the original model."
        )
    raise BadUsage(f"{where} has no {CONFIG}", "Name the folder or repo that `save_pretrained` wrote.")


def _card_data(card: Path) -> object:
    """Return the metadata at the head of a README.md, if there is any."""
    if not card.is_file():
        return None
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_CARD_HEAD)
    with suppress(yaml.YAMLError, RecursionError):
        # BaseLoader builds only strings, lists and dicts, so it is safe on untrusted YAML.
        return text.startswith("---") and yaml.load(text.partition("\n---")[0], yaml.BaseLoader)
    return None


def _parent(info: dict[str, Any]) -> str | None:
    """Return the one repo that a card says its model was trained from. A quantised copy has none."""
    named = at(info, ("cardData", "base_model"))
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    quantised = at(info, ("cardData", "base_model_relation")) == "quantized"
    if not isinstance(named, str) or quantised or f"base_model:quantized:{named}" in (info.get("tags") or ()):
        return None
    return named if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", named, re.ASCII) else None


def _bases(parent: str | None, config: Callable[[], Config]) -> Iterator[str]:
    for _ in range(_GENERATIONS):
        if not parent or not _same_shape(config, parent):
            return
        yield parent
        try:
            parent = _parent(repo_info(HubRef(parent, "main")))
        except NotOnHub:
            return


def _same_shape(config: Callable[[], Config], base: str) -> bool:
    """Return whether a model has its base's class, sizes and number format, as far as this login can see."""
    own, theirs = _if_readable(config), _if_readable(lambda: _from_hub(HubRef(base, "main"))[0].config())
    if own is None:
        return True
    if theirs is None:
        generates = str(at(own, _CLASS)).endswith(("ForCausalLM", "ForConditionalGeneration"))
        return generates and "quantization_config" not in own
    same_sizes = all(model_size(own, key) == model_size(theirs, key) for key in _SHAPE)
    return same_sizes and all(at(own, key) == at(theirs, key) for key in (_CLASS, _NUMBER_FORMAT))


def _if_readable(config: Callable[[], Config]) -> Config | None:
    try:
        return config()
    except NeedsNetwork:
        raise  # An outage must not change the draft.
    except Failure:
        return None
