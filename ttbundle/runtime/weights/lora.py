"""What is particular to a LoRA adapter: its files and its rank. All else is done as for any weights."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.weights.checks import check_model, read_model_json
from ttbundle.runtime.weights.selection import is_document

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
MERGE = (
    "merge the adapter into its base model with PEFT's merge_and_unload() and save_pretrained(), "
    "and serve the folder that this writes"
)
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes that vLLM can set aside for an adapter."""


def adapter_files(names: Collection[str], where: object) -> list[str]:
    """Choose the files to take from an adapter's `names`, and refuse what is not an adapter."""
    for name in (CONFIG, TENSORS):
        if name not in names:
            raise Failure(
                f"{where} has no {name}", "Name the folder or repo that PEFT's save_pretrained wrote."
            )
    return sorted(
        name for name in names if name in (CONFIG, TENSORS) or ("/" not in name and is_document(name))
    )


def local_adapter_files(folder: Path) -> list[str]:
    """List the files to take from an adapter's folder, and refuse one that is not whole."""
    names = adapter_files([path.name for path in folder.iterdir() if not path.is_dir()], folder)
    check_model(folder, names, folder, "Copy or download it again.")
    room_for(folder)
    return names


def room_for(folder: Path) -> int:
    """Return the rank that vLLM must set aside for the adapter in a folder, and refuse one that it cannot."""
    config = read_model_json(folder / CONFIG, folder)
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    is_lora = config.get("peft_type", "LORA") == "LORA" and not config.get("use_dora")
    if not (is_lora and all(type(rank) is int and 0 < rank <= _RANKS[-1] for rank in ranks)):
        raise Failure(
            f"{folder} is not a plain LoRA adapter of rank {_RANKS[-1]} or less, so vLLM cannot serve it",
            f"Instead, {MERGE}.",
        )
    return next(room for room in _RANKS if room >= max(ranks))
