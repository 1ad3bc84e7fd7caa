"""What is particular to a LoRA adapter: its files, its rank, and whether it fits the model."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.secrets import contains_secret
from ttbundle.runtime.weights.checks import MAX_JSON_BYTES, all_tensors, check_model, read_model_json
from ttbundle.runtime.weights.selection import is_document

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_TEMPLATE = "chat_template.jinja"
_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_COMPARED = (_TEMPLATE, "chat_template.json", _TOKENIZER, _TOKENIZER_CONFIG)
"""A trainer saves these beside an adapter. vLLM reads only the model's."""
MERGE = (
    "merge the adapter into its base model with PEFT's merge_and_unload() and save_pretrained(), "
    "and serve the folder that this writes"
)
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The choices for vLLM's --max-lora-rank."""
_IN_A_LAYER = re.compile(r"((?:layers|h|blocks)\.\d+)\.(.+?)(?:\.lora_([AB]))?\.(?:q?weight|weight_packed)$")
"""Matches a tensor's layer, module and LoRA half, but not its prefix, which varies with transformers."""
_NOT_TEXT = re.compile("vision|visual|audio")
"""Matches image and audio modules. vLLM ignores them in a LoRA adapter, and text-only models lack them."""
_UNPACKED = ("F32", "F16", "BF16", "F8_E4M3")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FAMILY = ("model_type", "vocab_size")


def adapter_files(names: Collection[str], where: object) -> list[str]:
    """Choose the files to take from an adapter's `names`, and refuse what is not an adapter."""
    for name in (CONFIG, TENSORS):
        if name not in names:
            raise Failure(
                f"{where} has no {name}", "Name the folder or repo that PEFT's save_pretrained wrote."
            )
    return sorted(
        name
        for name in names
        if name in (CONFIG, TENSORS, *_COMPARED) or ("/" not in name and is_document(name))
    )


def local_adapter_files(folder: Path) -> list[str]:
    """List the files to take from an adapter's folder, and refuse one that is not whole."""
    names = adapter_files([path.name for path in folder.iterdir() if not path.is_dir()], folder)
    check_model(folder, names, folder, "Copy or download it again.")
    rank_needed(folder)
    if secrets := [name for name in names if name != TENSORS and contains_secret(folder / name)]:
        raise Failure(f"{folder / secrets[0]} contains a token or a key", "Take it out of that file.")
    return names


def rank_needed(folder: Path) -> int:
    """Return the smallest of _RANKS that fits a folder's LoRA adapter, or raise if vLLM cannot serve it."""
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


def base_model_of(folder: Path) -> str:
    """Return what an adapter names as the model that it was trained on: a repo, a path or nothing."""
    return str(read_model_json(folder / CONFIG, folder).get("base_model_name_or_path") or "")


def outline(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sizes and family from a model's config, which its fine-tunes and copies normally share."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    padded = "intermediate_size" if "quantization_config" in config else None  # GPTQ and AWQ may round it up.
    return {key: text[key] for key in (*_SIZES, *_FAMILY) if key in text and key != padded}


def require_fit(
    name: str, folder: Path, model: Path, own: Mapping[str, Any], base: Mapping[str, Any]
) -> None:
    """Refuse an adapter of another model, which vLLM would silently pad or apply in part.

    `own` is the `outline` of the model in the folder `model`, and `base` that of the adapter's, if known.
    """
    differing = [key for key in base if own.get(key, base[key]) != base[key]]
    if not set(_FAMILY) <= set(differing):  # A fine-tune may add tokens, and a copy may change its class.
        differing = [key for key in differing if key in _SIZES]
    causes = [
        f"{base_model_of(folder)} has {key} {base[key]}, and this model has {own[key]}" for key in differing
    ]
    if cause := next(iter(causes or _misfits(folder, model, own.get("hidden_size"))), None):
        raise Failure(
            f"the LoRA adapter {name} was made for another model: {cause}",
            f"Take it out of [lora], or serve the model that its {CONFIG} names.",
        )


def require_same_template(name: str, folder: Path, model: Path) -> None:
    """Refuse an adapter with a chat template of its own, as vLLM would give it that of the `model`."""
    if (own := _templates(folder)) and own.keys().isdisjoint(_templates(model)):
        raise Failure(
            f"the LoRA adapter {name} was trained with another chat template than the model's",
            "A server has only one. Choose it with --chat-template FILE in the spec's serve.args. "
            f"The adapter's is in {next(iter(own.values()))}",
        )


def require_same_tokens(name: str, folder: Path, model: Path) -> None:
    """Refuse a LoRA adapter whose tokenizer has added tokens that the `model`'s tokenizer lacks."""
    own = _added_tokens(folder, _text(folder / _TOKENIZER))
    if not (own and (vocabulary := _text(model / _TOKENIZER))):
        return
    padding, config = _settings(folder / _TOKENIZER_CONFIG).get("pad_token"), _text(model / _TOKENIZER_CONFIG)
    for number, token in sorted(own - _added_tokens(model, vocabulary)):
        quoted = "|".join(re.escape(json.dumps(token, ensure_ascii=each)) for each in (True, False))
        # Loading adds the tokens that a config names, and a trainer may mark an ordinary one as special.
        known = re.search(quoted, config) or re.search(rf"({quoted}):\s*{number}\b", vocabulary)
        if not known and token != padding:  # No prompt has padding.
            raise Failure(
                f"the LoRA adapter {name} was trained with another tokenizer, with {token!r} as {number}",
                f"A server has only the model's. Instead, {MERGE}.",
            )


def _templates(folder: Path) -> dict[str, Path]:
    """Map the default chat templates in a folder, with whitespace normalised, to their files."""
    found = [(_text(folder / _TEMPLATE), folder / _TEMPLATE)]
    for path in () if found[0][0] else (folder / "chat_template.json", folder / _TOKENIZER_CONFIG):
        template = _settings(path).get("chat_template")
        with suppress(TypeError, KeyError):  # A tokenizer may have a list of them, each with a name.
            template = {each["name"]: each["template"] for each in template}["default"]
        found.append((template, path))
    return {" ".join(text.split()): path for text, path in found if text and isinstance(text, str)}


def _added_tokens(folder: Path, tokenizer: str) -> set[tuple[int, str]]:
    """List the added tokens and their ids. `tokenizer` is the text of tokenizer.json, too long to parse."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if start := re.search(r'"added_tokens":\s*(?=\[)', tokenizer):
            rows = {row["id"]: row for row in json.JSONDecoder().raw_decode(tokenizer, start.end())[0]}
        else:
            rows = _settings(folder / _TOKENIZER_CONFIG)["added_tokens_decoder"]
        return {(int(number), str(row["content"])) for number, row in rows.items()}
    return set()


def _settings(path: Path) -> Any:
    return read_model_json(path, path.parent) if path.exists() else {}


def _text(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(MAX_JSON_BYTES)


def _misfits(folder: Path, model: Path, hidden_size: object) -> Iterator[str]:
    """Describe each module of an adapter for which the model has no layer, or one of another size."""
    layers, packed, shapes = set(), set(), defaultdict[tuple[str, str], list[Any]](list)
    for layer, module, _, row in _matrices(all_tensors(model)):
        layers.add(layer)
        if row.get("dtype") in _UNPACKED:  # GPT-2 stores its matrices transposed.
            shapes[layer, module] += [row["shape"], row["shape"][::-1]]
        else:  # Its shape is unknown, and an image encoder may have an unpacked module of the same name.
            packed.add((layer, module))
    halves = {
        (layer, module, half): row["shape"] for layer, module, half, row in _matrices(all_tensors(folder))
    }
    for layer, module, half in halves:
        if half != "A" or (layer, module, "B") not in halves:
            continue
        shape, where = [halves[layer, module, "B"][0], halves[layer, module, "A"][1]], f"{layer}.{module}"
        if shape in (known := shapes[layer, module]):
            continue
        if layer not in layers and f"{layer.partition('.')[0]}.0" in layers:
            yield f"it changes {layer}, which this model does not have"
        elif known and (layer, module) not in packed:
            yield f"its {where} has the shape {shape}, and this model's has {known[0]}"
        elif module == "self_attn.q_proj" and hidden_size not in (None, shape[1]):
            yield f"its {where} takes {shape[1]} inputs, and this model's hidden_size is {hidden_size}"


def _matrices(tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str, str | None, Any]]:
    """Yield (layer, module, LoRA half "A" or "B" or None, header row) for each matrix of the text model."""
    for name, row in tensors:
        found, shape = _IN_A_LAYER.search(name), row.get("shape")
        if found and isinstance(shape, list) and len(shape) == 2 and not _NOT_TEXT.search(name):
            yield found[1], found[2], found[3], row
