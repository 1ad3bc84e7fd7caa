"""Reading tt-model's schema 6 manifest."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ttbundle.recipe.tt_model import MANIFEST, SCHEMA
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.tables import dotted, walk
from ttbundle.spec.load import MAX_NESTING

_REPACKAGE = "Make it again with `tt-model package-thin`, or draft a spec with `ttbundle init`."
_INFORMATIVE = ("schema_version", "tt_metal_version", "producer", "target_device", "repo_type")


class _Block(BaseModel):
    """Keys that are not declared here are kept, so that the import can say that it left them."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    def unread(self, prefix: str = "") -> Iterator[str]:
        for key, value in self:
            if isinstance(value, _Block):
                yield from value.unread(f"{prefix}{key}.")
            elif value and key in (self.model_extra or {}) and key not in _INFORMATIVE:
                yield f"{prefix}{key}"


class Pointer(_Block):
    """A Hub repo and its revision."""

    repo_id: str = Field(validation_alias=AliasChoices("repo_id", "repo"))
    revision: str | None = None


class Mesh(_Block):
    """The chips that the model runs on."""

    devices: int = 0
    topology: str = ""
    fabric: str = ""


class Entrypoint(_Block):
    """The model's class, and the architecture that it is registered for."""

    cls: str = Field(validation_alias=AliasChoices("cls", "class"))
    arch_name: str


class Resources(_Block):
    """The server's sizes and further arguments."""

    # tt-model's run.sh fills in these two.
    max_num_seqs: int = 32
    block_size: int = 64
    max_model_len: int | None = None
    trace_region_bytes: int | None = None
    extra_args: list[str] = []
    tt_additional_config: dict[str, Any] = {}


class Capabilities(_Block):
    """The parsers of tool calls and of reasoning."""

    tool_parser: str | None = None
    reasoning_parser: str | None = None


class Vllm(_Block):
    """The vLLM to install."""

    version: str = "0.25.1"
    overrides: str = ""
    wheel: str = ""


class Deps(_Block):
    """The packages to install, and where the bundle keeps them."""

    kind: str = "vllm"
    python: str | None = None
    requirements: str = "requirements.txt"
    wheels: list[str] = []
    models_wheels: list[str] = []
    wheels_dir: str = ""
    vllm: Vllm = Vllm()
    model_dir: str = "."


class Manifest(_Block):
    """All that the import reads of a manifest."""

    name: str
    arch: str
    deps: Deps
    device_count: int = 1
    weights: Pointer | None = None
    auxiliary_weights: list[Pointer] = []
    mesh: Mesh = Mesh()
    entrypoint: Entrypoint | None = None
    resources: Resources = Resources()
    capabilities: Capabilities = Capabilities()
    env: dict[str, str] = {}


def check_storable(data: object) -> None:
    """Raise ValueError for JSON that a spec could not hold."""
    if not isinstance(data, dict) or any(len(key) > MAX_NESTING // 2 for key, _ in walk(data)):
        raise ValueError("it is not an object, or nests too deep")
    # JSON allows half of a surrogate pair, and UTF-8 does not.
    json.dumps(data, ensure_ascii=False).encode()


def read_manifest(content: bytes) -> Manifest:
    """Parse a manifest, and refuse any but that of a schema 6 vLLM bundle."""
    try:
        data = json.loads(content)
        check_storable(data)
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{MANIFEST} is damaged: {error}", _REPACKAGE) from None
    if (schema := str(data.get("schema_version", 5))) != SCHEMA:
        raise BadUsage(
            f"{MANIFEST} has schema {schema[:20]!r}, and only {SCHEMA} can be imported", _REPACKAGE
        )
    try:
        manifest = Manifest.model_validate(data)
    except ValidationError as error:
        faults = "; ".join(f"{dotted(each['loc'])}: {each['msg']}" for each in error.errors()[:10])
        raise BadUsage(f"{MANIFEST} is damaged: {faults}", _REPACKAGE) from None
    if manifest.deps.kind != "vllm":
        raise BadUsage(f"this is a {manifest.deps.kind!r} bundle, and ttbundle serves only with vLLM")
    return manifest
