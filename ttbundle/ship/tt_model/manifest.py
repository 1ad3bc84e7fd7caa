"""Reading tt-model's schema 6 manifest."""

import json
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from ttbundle.recipe.tt_model import MANIFEST, SCHEMA
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.tables import Table, dotted, nested_items, split, without
from ttbundle.spec.load import MAX_NESTING

_REPACKAGE = "Make it again with `tt-model package-thin`, or draft a spec with `ttbundle init`."
_READ = [
    *("name", "arch", "schema_version", "tt_metal_version", "producer"),
    *("weights.repo_type", "deps.vllm.target_device"),
]
"""The manifest's keys that are not reported as left out of an import. `_at` adds each key that it reads."""


def _at(default: object, *keys: str) -> Any:
    """Declare a field that is read from the first of these keys that the manifest has."""
    _READ.extend(keys)
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*key.split(".")) for key in keys)))


class Pointer(BaseModel):
    """A Hub repo and its revision."""

    repo_id: str = Field(validation_alias=AliasChoices("repo_id", "repo"))
    revision: str | None = None


class TtModelManifest(BaseModel):
    """All that the import reads of a manifest, with the defaults that tt-model gives it."""

    name: str
    arch: str
    deps: Table
    repo: str = _at("", "weights.repo_id", "weights.repo")
    revision: str = _at("", "weights.revision")
    auxiliary_weights: list[Pointer] = _at([], "auxiliary_weights")
    device_count: int = _at(1, "device_count")
    devices: int = _at(0, "mesh.devices")
    topology: str = _at("", "mesh.topology")
    fabric_config: str = _at("", "mesh.fabric")
    main_class: str = _at("", "entrypoint.cls", "entrypoint.class")
    arch_name: str = _at("", "entrypoint.arch_name")
    max_model_len: int = _at(0, "resources.max_model_len")
    max_num_seqs: int = _at(32, "resources.max_num_seqs")
    block_size: int = _at(64, "resources.block_size")
    trace_region_size: int = _at(0, "resources.trace_region_bytes")
    extra_args: list[str] = _at([], "resources.extra_args")
    config: Table = _at({}, "resources.tt_additional_config")
    tool_call_parser: str = _at("", "capabilities.tool_parser")
    reasoning_parser: str = _at("", "capabilities.reasoning_parser")
    env: dict[str, str] = _at({}, "env")
    kind: str = _at("vllm", "deps.kind")
    python: str | None = _at(None, "deps.python")
    requirements: str = _at("requirements.txt", "deps.requirements")
    wheels: list[str] = _at([], "deps.wheels")
    models_wheels: list[str] = _at([], "deps.models_wheels")
    wheels_dir: str = _at("", "deps.wheels_dir")
    model_dir: str = _at(".", "deps.model_dir")
    vllm: str = _at("0.25.1", "deps.vllm.version")
    vllm_wheel: str = _at("", "deps.vllm.wheel")
    overrides: str = _at("", "deps.vllm.overrides")


def check_storable(data: object) -> None:
    """Raise ValueError for JSON that a spec could not contain."""
    if not isinstance(data, dict) or any(len(key) > MAX_NESTING // 2 for key, _ in nested_items(data)):
        raise ValueError("it is not an object, or nests too deep")
    # JSON allows half of a surrogate pair, and UTF-8 does not.
    json.dumps(data, ensure_ascii=False).encode()


def read_tt_model_manifest(content: bytes) -> tuple[TtModelManifest, list[str]]:
    """Parse the manifest of a schema 6 vLLM bundle, refuse any other, and list its unread keys."""
    try:
        check_storable(data := json.loads(content))
        if (schema := str(data.get("schema_version", 5))[:20]) != SCHEMA:
            raise BadUsage(f"{MANIFEST} has schema {schema!r}, and only {SCHEMA} can be imported", _REPACKAGE)
        manifest = TtModelManifest.model_validate(_without_nulls(data))
    except ValidationError as error:
        faults = "; ".join(f"{dotted(each['loc'])}: {each['msg']}" for each in error.errors()[:10])
        raise BadUsage(f"{MANIFEST} is damaged: {faults}", _REPACKAGE) from None
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{MANIFEST} is damaged: {error}", _REPACKAGE) from None
    if manifest.kind != "vllm":
        raise BadUsage(f"this is a {manifest.kind!r} bundle, and ttbundle serves only with vLLM")
    rest = nested_items(without(data, map(split, _READ)))
    unread = (key for key, value in rest if value and not isinstance(value, dict | list))
    return manifest, [f"the manifest's {dotted(key)}" for key in unread]


def _without_nulls(table: Table) -> Table:
    """Drop the keys that tt-model has left unset. The plugin's own config stays as it is."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) and key != "tt_additional_config" else value
        for key, value in table.items()
        if value is not None
    }
