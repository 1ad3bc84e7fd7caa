"""The tables and keys of a spec. The descriptions here are what editors show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.tables import Table, nested_items
from ttbundle.runtime.engine.tasks import TASKS
from ttbundle.runtime.targets import DEFAULT_KIND, TARGETS
from ttbundle.spec import values as v

FORMAT = 2
"""The spec format's version. Format 1 had no weights.model_name, and called every model "model-dir"."""
MAX_PROFILES = 100


class Section(BaseModel):
    """A table of a spec. It refuses unknown keys, and converts no value."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    def written(self) -> Table:
        """Return only the keys that were given, so that the result can be merged over another table."""
        return self.model_dump(exclude_unset=True)


class Weights(Section):
    """The model's weights: a Hub repo or a local folder."""

    repo: v.HubModel | None = Field(default=None, description="A Hub repo: org/name, or its address.")
    revision: v.Revision | None = Field(
        default=None, description="A commit, tag or branch of repo. Default: main."
    )
    path: v.Filled | None = Field(default=None, description="A local folder, in place of repo.")
    config_from: v.HubModel | None = Field(
        default=None, description="org/name[@revision] whose config to use."
    )
    model_name: v.ModelName | None = Field(
        default=None,
        description="What the model's code calls it. Default: that of config_from, the repo or the folder.",
    )
    license: v.Word | None = Field(default=None, description="The weights' licence, as the Hub names it.")


def _target_keys(*, per_profile: bool) -> type[Section]:
    """Return a section with the keys that the targets take under [target]."""
    fields: dict[str, Any] = {}
    for target in TARGETS.values():
        for name, key in target.spec_keys.items():
            if key.per_profile == per_profile:
                kind: Any = Annotated[key.type, AfterValidator(_reader(key.read))] if key.read else key.type
                field = Field(default=key.default, description=key.description)
                fields[name] = (kind | None if key.default is None else kind, field)
    return create_model("TargetKeys", __base__=Section, **fields)


def _reader(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def validate(value: Any) -> Any:
        try:
            return read(value)
        except BadUsage as error:
            raise ValueError(f"is wrong: {error.message}. {error.hint}") from None

    return validate


class Hardware(_target_keys(per_profile=True)):  # type: ignore[misc]
    """What a profile may change of the target."""


class Target(_target_keys(per_profile=False), Hardware):  # type: ignore[misc]
    """What the model runs on."""

    kind: Literal[tuple(TARGETS)] = DEFAULT_KIND  # type: ignore[valid-type]


class Packages(Section):
    """What to install, beyond or in place of the target's defaults."""

    python: v.PythonVersion = "3.12"
    vllm: v.Version | None = None
    torch: v.Version | None = None
    requirements: list[v.RequirementText] = Field(default=[], description="Packages from the index.")
    wheels: dict[v.Name, v.WheelSource] = Field(
        default={},
        description="Package name to a wheel, an sdist, a folder, git+URL@REF or hf://org/repo/path.",
    )


class Adapter(Section):
    """The class that runs the model on Tenstorrent chips."""

    arch: v.ClassName = Field(description="The architecture that the model's config.json names.")
    main_class: v.ClassPath = Field(description="module:Class.")
    code: v.Filled | None = Field(default=None, description="A folder of Python code to ship in the bundle.")


class Serve(Section):
    """vLLM's settings. Each key but args becomes the flag of the same name."""

    port: Annotated[int, Field(gt=0, le=65535)] | None = None
    served_model_name: Annotated[str, Field(pattern=r"^[^-]")] | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32", "half", "float"] | None = None
    max_model_len: v.Count | None = None
    max_num_seqs: v.Count | None = None
    max_num_batched_tokens: v.Count | None = None
    block_size: v.Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    tool_call_parser: v.Word | None = None
    reasoning_parser: v.Word | None = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool | None = None
    trust_remote_code: bool | None = None
    args: list[v.Argument] = Field(default=[], description="Any other vLLM arguments, one word to an item.")


class Drafter(Section):
    """Speculative decoding. `drafter = false` turns it off."""

    kind: Literal["dflash2"] = "dflash2"
    weights: v.HubModel | None = Field(default=None, description="org/name[@revision].")
    block: v.Count = 8
    serve_block: v.Count = 32
    fold_seed: bool = True


def _drafter(value: Any) -> Any:
    # Validate by hand: pydantic would report one mistake once for each member of the union.
    if isinstance(value, dict):
        return Drafter.model_validate(value)
    if value is not False:
        raise ValueError("must be a table, or false")
    return value


DrafterOrOff = Annotated[Drafter | Literal[False] | None, BeforeValidator(_drafter)]


class Override(Section):
    """Changes that are chosen at start-up. All profiles share the weights and the packages."""

    unset: list[str] = Field(default=[], description='Keys to leave out, such as "env.NAME".')
    target: Hardware = Field(default_factory=Hardware)
    serve: Serve = Field(default_factory=Serve)
    drafter: DrafterOrOff = None
    env: dict[v.Variable, v.Text] = {}


class Tool(Section):
    """A function that the model must call."""

    name: v.Word
    description: str = ""
    parameters: v.JsonSchema | None = Field(
        default=None, description="The JSON Schema that its arguments must fit."
    )


class Smoke(Section):
    """A smoke test: a prompt with expect, tool or json_schema; or a command."""

    name: v.Name
    tier: Literal["pr", "full"] = Field(
        default="pr", description="The full tier also runs the pr tier's tests."
    )
    min_chips: Annotated[int, Field(ge=0, le=1024)] = Field(default=0, description="Skip it on fewer chips.")
    timeout: Annotated[float, Field(gt=0, le=86400)] = Field(default=120.0, description="In seconds.")
    prompt: v.Filled | None = None
    max_tokens: v.Count | None = None
    expect: v.Pattern | None = Field(default=None, description="A regular expression to find in the answer.")
    tool: Tool | None = None
    json_schema: v.JsonSchema | None = Field(
        default=None, description="The JSON Schema that the answer must fit."
    )
    command: Annotated[list[v.Text], Field(min_length=1)] | None = Field(
        default=None, description="A program and its arguments. It passes by exiting with 0."
    )

    @model_validator(mode="after")
    def _checks_one_thing(self) -> Smoke:
        given = self.model_fields_set
        if self.command:
            if extra := sorted(given & {"prompt", "max_tokens", "expect", "tool", "json_schema"}):
                raise ValueError(f"runs a command, so it takes no {' or '.join(extra)}")
            if not self.command[0] or (len(self.command) == 1 and " -" in self.command[0]):
                raise ValueError("runs no shell, so its command needs one word to an item")
        elif not self.prompt:
            raise ValueError("needs a prompt or a command")
        elif not given & {"expect", "tool", "json_schema"}:
            raise ValueError("checks nothing; add expect, tool or json_schema")
        elif {"tool", "json_schema"} <= given:
            raise ValueError("takes either tool or json_schema, and not both")
        return self


class Spec(Section):
    """A model, the hardware that it runs on, and how to serve it."""

    format: Literal[1, 2] = Field(default=2, description="The version of the spec format.")
    name: v.Name = Field(description="The bundle's folder, and the model's id in the API.")
    description: str = ""
    task: Literal[tuple(TASKS)] | None = Field(  # type: ignore[valid-type]
        default=None, description="What the model is for. Default: what its server turns out to answer."
    )
    weights: Weights
    target: Target = Field(default_factory=Target)
    packages: Packages = Field(default_factory=Packages)
    adapter: Adapter | None = None
    lora: dict[v.Name, v.LoraSource] = Field(
        default={},
        description="LoRA adapters: the model id to serve each as, to org/name[@revision] or a folder.",
    )
    serve: Serve = Field(default_factory=Serve)
    drafter: DrafterOrOff = None
    env: dict[v.Variable, v.Text] = Field(default={}, description="The model's own switches.")
    profiles: dict[v.ProfileName, Override] = Field(default={}, max_length=MAX_PROFILES)
    smoke: list[Smoke] = []


class SpecFile(Spec):
    """A ttbundle spec: a model, the hardware that it runs on, and how to serve it."""

    extends: v.Filled | None = Field(default=None, description="A catalog name or a path to start from.")
    unset: list[str] = Field(default=[], description='Inherited keys to leave out, such as "env.NAME".')


def json_schema() -> Table:
    """Return the schema of one file, for editors."""
    schema = SpecFile.model_json_schema()
    for _, node in list(nested_items(schema)):
        # TOML has no null, so an editor should not offer it.
        if isinstance(node, dict) and "anyOf" in node:
            choices = [choice for choice in node.pop("anyOf") if choice != {"type": "null"}]
            node |= choices[0] if len(choices) == 1 else {"anyOf": choices}
            if node.get("default", "") is None:
                del node["default"]
    # A file that extends another may inherit any of these.
    del schema["$defs"]["Adapter"]["required"]
    standalone = {"if": {"required": ["extends"]}, "else": {"required": schema.pop("required")}}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return draft | schema | standalone | {"title": "ttbundle spec"}
