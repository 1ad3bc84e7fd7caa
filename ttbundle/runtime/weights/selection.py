"""Choosing which of a model's files to fetch or copy: all except those known to be unneeded."""

import re
from collections.abc import Collection, Mapping

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.secrets import SECRET_FILE_NAME

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
OVERLAY = (CONFIG, "preprocessor_config.json", "video_preprocessor_config.json")
"""What `config_from` supplies."""
_MISTRAL_CONFIG = "params.json"

_UNNEEDED_FOLDER = (
    r"\..*|__pycache__|lost\+found"
    r"|checkpoint-\d+|global_step\d+|runs|logs|wandb"  # Left by training.
    r"|onnx|openvino|coreml|gguf|metal|original"  # The same model for other programs.
)
_UNNEEDED_FILE = (
    r"\..*|.*~|.*\.(bak|orig|swp|tmp|part|incomplete|pyc)"
    # Other formats.
    r"|.*\.(onnx(.data)?|gguf|ggml|llamafile|h5|keras|msgpack|ot|tflite|mlmodel|nemo|ckpt|engine)"
    r"|.*\.(h5|msgpack)\.index\.json|openvino_.*|consolidated.*\.pth?"
    # The state, logs and data of training.
    r"|(optimizer|scheduler|scaler|rng_state|training_args).*\.(pt|pth|bin|safetensors)|.*_states\.pt"
    r"|trainer_state\.json|events\.out\..*|.*\.(log|out|parquet|arrow|ipynb)|(?!tokenizer|vocab).*\.jsonl"
    # The model card's pictures, and what ttbundle itself may have put beside local weights.
    r"|.*\.(png|jpe?g|gif|svg|webp|mp4|pdf|toml|lock|whl|tar\.zst)"
    # Secrets.
    rf"|{SECRET_FILE_NAME}|.*(credentials|secrets?)\.(json|ya?ml|txt)"
)
_PICKLED_COPY = r"(pytorch_)?model([-._].*)?\.(bin|pt|pth)(\.index.*\.json)?"
_SAFETENSORS_COPY = r"model(-\d+-of-\d+|\.\w+(-\d+-of-\d+)?)?\.safetensors"
_DOCUMENT = r"(.*/)?(.*\.md|(LICEN[CS]E|NOTICE|COPYING)[^/]*)"
_SETTING = (
    r"((generation|\w*processor|\w*quant\w*|sentence_bert)_)?config\.json|.*/config\.json"
    r"|tokenizer[\w.]*\.(jsonl?|model(\.v\d+)?)|vocab\.(json|txt)|merges\.txt"
    r"|(special_tokens_map|added_tokens|tekken|params|modules|config_sentence_transformers)\.json"
    r"|chat_template\.json|.*\.(jinja|model|tiktoken)|(modeling|configuration|tokenization)_\w+\.py"
)


def is_shard(name: str) -> bool:
    """Tell whether a file contains tensors in the safetensors format."""
    return name.endswith(".safetensors")


def is_document(name: str) -> bool:
    """Tell whether a file is only for people to read, so that it cannot change what is served."""
    return bool(re.fullmatch(_DOCUMENT, name, re.IGNORECASE))


def is_essential(name: str) -> bool:
    """Tell whether serving is known to read a file: a shard, a config, the tokenizer, a template or code."""
    return is_shard(name) or name == INDEX or bool(re.fullmatch(_SETTING, name))


def is_unneeded(name: str) -> bool:
    """Tell from its path alone whether a file is left out. A path that ends in a slash is a folder's."""
    *folders, file = name.split("/")
    return any(re.fullmatch(_UNNEEDED_FOLDER, folder) for folder in folders) or bool(
        re.fullmatch(_UNNEEDED_FILE, file, re.IGNORECASE)
    )


def serving_files(names: Collection[str], index: Mapping[str, str] | None, where: object) -> list[str]:
    """Choose the files to take from a model's `names`, and refuse a model that lacks a shard."""
    shards = _unindexed_shards(names) if index is None else set(index.values())
    if not shards:
        raise Failure(
            f"{where} has no safetensors weights",
            "Name the folder or repo that contains model.safetensors or its shards. "
            "transformers' save_pretrained converts other formats, once any LoRA adapter is merged.",
        )
    if missing := sorted(shards.difference(names)):
        raise Failure(
            f"{where} lacks {len(missing)} of its {len(shards)} shards, the first being {missing[0]}",
            "Finish the download or upload that made it.",
        )
    with_safetensors = {name.rpartition("/")[0] for name in names if is_shard(name)}

    def is_duplicate(name: str) -> bool:
        folder, _, file = name.rpartition("/")
        if re.fullmatch(_PICKLED_COPY, file):
            return folder in with_safetensors
        if name.startswith("consolidated"):  # vLLM prefers Mistral's format where it is complete.
            return _MISTRAL_CONFIG not in names
        if name.startswith("adapter_"):  # With no index, vLLM would load these tensors as the model's own.
            return index is None
        return bool(re.fullmatch(_SAFETENSORS_COPY, name))

    return sorted({*shards, *(name for name in names if not is_unneeded(name) and not is_duplicate(name))})


def _unindexed_shards(names: Collection[str]) -> set[str]:
    if "model.safetensors" in names:
        return {"model.safetensors"}
    on_top = (name for name in names if is_shard(name) and "/" not in name)
    shards = {name for name in on_top if not is_unneeded(name) and not name.startswith("adapter_")}
    # With no index, infer the other shards from a name such as model-00001-of-00003.
    for name in list(shards):
        if match := re.fullmatch(r"(.*-)(\d{5})(-of-0(\d{4})\.safetensors)", name):
            first = 0 if f"{match[1]}00000{match[3]}" in shards else 1
            shards.update(f"{match[1]}{n:05}{match[3]}" for n in range(first, first + int(match[4])))
    return shards


def require_config(names: Collection[str], where: object) -> None:
    """Refuse a model that has no config, in Hugging Face's format or in Mistral's."""
    if CONFIG not in names and _MISTRAL_CONFIG not in names:
        raise Failure(f"{where} has no {CONFIG}", "Use weights in the Hugging Face layout.")
