"""Which of a model's files serving reads."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import stays_inside

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
OVERLAY = (CONFIG, "preprocessor_config.json", "video_preprocessor_config.json")
"""What `config_from` supplies."""

# An allow-list, because a training folder also holds logs, optimiser state and sometimes credentials.
_SETTINGS = (
    r"((generation|\w*processor|\w*quant\w*|sentence_bert)_)?config\.json"
    r"|tokenizer[\w.]*\.(json|model(\.v\d+)?)|vocab\.(json|txt)|merges\.txt"
    r"|(special_tokens_map|added_tokens|tekken|params|modules|config_sentence_transformers)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja|\d+_Pooling/config\.json"
    r"|\w[\w.-]*\.(model|tiktoken)"
)
_MODEL_CODE = r"(modeling|configuration|tokenization)_\w+\.py"


def is_shard(name: str) -> bool:
    return name.endswith(".safetensors")


def settings(names: Collection[str]) -> list[str]:
    """The configs, tokenizer and templates among `names`, and the model's own code if it has any."""
    has_code = any(re.fullmatch(_MODEL_CODE, name) for name in names if name.endswith(".py"))
    pattern = re.compile(_SETTINGS + (r"|\w+\.py" if has_code else ""))
    return [name for name in names if pattern.fullmatch(name)]


def read_index(data: bytes, where: object) -> dict[str, str]:
    """Each tensor's shard."""
    try:
        index: dict[str, str] = json.loads(data)["weight_map"]
        strays = [name for name in set(index.values()) if not (is_shard(name) and stays_inside(name))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Failure(f"{INDEX} in {where} is damaged", "Get a whole copy of the weights.") from None
    if strays:
        raise Failure(
            f"{INDEX} in {where} names {strays[0]!r}, which is not a safetensors file inside the folder",
            "Mend the index, or use other weights.",
        )
    return index


def serving_files(names: Collection[str], index: dict[str, str] | None, where: object) -> list[str]:
    shards = _unindexed_shards(names) if index is None else set(index.values())
    if not shards:
        raise Failure(
            f"{where} has no safetensors weights",
            "Name the folder or repo that holds model.safetensors or its shards. "
            "transformers' save_pretrained converts other formats, once any LoRA adapter is merged.",
        )
    if missing := sorted(shards.difference(names)):
        raise Failure(
            f"{where} lacks {len(missing)} of its {len(shards)} shards, the first being {missing[0]}",
            "Finish the download or upload that made it.",
        )
    return sorted({*settings(names), *shards, *([] if index is None else [INDEX])})


def _unindexed_shards(names: Collection[str]) -> set[str]:
    if "model.safetensors" in names:
        return {"model.safetensors"}
    shards = {
        name
        for name in names
        if is_shard(name) and "/" not in name and not name.startswith((".", "adapter_"))
    }
    # With no index, a name such as model-00001-of-00003 is all that tells of the others.
    for name in list(shards):
        if match := re.fullmatch(r"(.*-)(\d{5})(-of-0(\d{4})\.safetensors)", name):
            first = 0 if f"{match[1]}00000{match[3]}" in shards else 1
            shards.update(f"{match[1]}{n:05}{match[3]}" for n in range(first, first + int(match[4])))
    return shards


def require_config(names: Collection[str], where: object) -> None:
    if CONFIG not in names:
        raise Failure(f"{where} has no {CONFIG}", "Use weights in the Hugging Face layout.")


def require_mtp(tensors: Iterable[str], where: object) -> None:
    if not any(".mtp." in f".{tensor}" for tensor in tensors):
        raise Failure(
            f"{where} has no mtp.* tensors, which the drafter needs",
            "Choose a profile with `drafter = false`, or weights that have them. Fine-tuning can drop them.",
        )
