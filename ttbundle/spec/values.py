"""The types of a spec's values: what each accepts, and how it is normalised."""

import re
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hub import ADDRESS, HubRef, split_hub
from ttbundle.runtime.base.tables import nested_items
from ttbundle.runtime.packages.names import ON_NO_INDEX, name_of, provided_by

NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?"
_GIT = re.compile(
    r"git\+(?P<url>(?:https?|ssh|file)://[^/\x00- ]*/[^@#\x00-\x1f]+)"
    r"(?:@(?P<ref>\w[\w.+/-]*))?(?:#subdirectory=(?P<folder>[\w./ -]+))?"
)


class GitSource(NamedTuple):
    """One folder of a git repository, at a branch, a tag or a commit."""

    url: str
    ref: str
    folder: str


class WrittenFloat(float):
    """A TOML float that keeps its source text, so that `python = 3.10` is read as "3.10" and not "3.1"."""

    def __init__(self, text: str) -> None:
        self.text = text


def hub_ref(text: str) -> HubRef:
    """Parse `org/name[@revision]`, the form to which the schema normalises a Hub repo."""
    repo, _, revision = text.partition("@")
    return HubRef(repo, revision or "main")


def folder_name(folder: PurePath) -> str:
    """Return the folder's name, or the repo's name if the folder is a snapshot in the Hub's cache."""
    cached = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$", str(folder))
    return cached[1] if cached else folder.name


def is_remote(source: str) -> bool:
    """Return whether a package's source is an address, and not a path."""
    return "://" in source or source.startswith("git+")


def parse_git(source: str) -> GitSource:
    """Parse `git+URL[@REF][#subdirectory=DIR]`. A ValueError's text is worded to follow the key's name."""
    if not (match := _GIT.fullmatch(source.strip())):
        raise ValueError("must be git+URL@REF[#subdirectory=DIR], with an https, ssh or file URL")
    folder = (match["folder"] or "").removeprefix("./").strip("/")
    if folder and not stays_inside(folder):
        raise ValueError("must name a subdirectory inside the repository")
    return GitSource(match["url"], match["ref"] or "HEAD", folder)


def _as_text(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text.replace("_", "")
    return str(int(value)) if isinstance(value, int) else value


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {wanted}")
        return text

    return AfterValidator(check)


def _hub_model(text: str) -> str:
    repo, revision, path = split_hub(text)
    if path:
        raise ValueError("must name a whole model repo, as org/name, and nothing inside it")
    return f"{repo}@{revision}" if revision else repo


def is_lora_path(text: str) -> bool:
    """Return whether a [lora] entry is a path, not a repo. In a loaded spec, every folder is absolute."""
    return text.startswith(("/", ".", "~")) or "/" not in text


def _lora_source(text: str) -> str:
    return text if is_lora_path(text) else _hub_model(text)


def _wheel_source(text: str) -> str:
    """Validate a package's source, and normalise a Hub URL to hf://org/repo[@revision][/path]."""
    if not is_remote(text):
        return text
    if text.startswith("git+"):
        parse_git(text)
        return text.strip()
    if not re.match(ADDRESS, text):
        raise ValueError(
            "must be a path, git+URL@REF or hf://org/repo[@revision][/path]; download the wheel first"
        )
    repo, revision, path = split_hub(text)
    return f"hf://{repo}{f'@{revision}' if revision else ''}{path}"


def _argument(text: str) -> str:
    if re.match(r"--[\w.-]+\s", text):
        raise ValueError("contains a flag and its value; write them as two items")
    return text


def requirement(text: str) -> str:
    """Check one entry of packages.requirements."""
    if re.search(r"[@/]|\.(whl|zip|tar\.gz)$", text):
        raise ValueError("is a URL or a path, which cannot be pinned; put the wheel under [packages.wheels]")
    # Skip the full parser for a plain pin, since importing it takes 5% of a build's time.
    if not re.fullmatch(rf"{NAME}(==[0-9]+(\.[0-9]+)*)?", text):
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            Requirement(text)
        except (InvalidRequirement, RecursionError):
            raise ValueError('must be a requirement such as "transformers==5.17.0"') from None
    name = name_of(text)
    if name in ON_NO_INDEX:
        raise ValueError(f"asks for {name}, which is on no index; give its wheel under [packages.wheels]")
    if (key := provided_by(name) or name) in ("vllm", "torch"):
        raise ValueError(f"asks for {name}; set its version with packages.{key}")
    return text.strip()


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"is not a JSON Schema: at {error.json_path}, {error.message}") from None
    targets = [
        value for key, value in nested_items(schema) if key[-1:] == ("$ref",) and isinstance(value, str)
    ]
    if not all(target.startswith("#") for target in targets):
        raise ValueError("refers to another file; put what $ref names under $defs")
    return schema


Filled = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0, lt=2**63)]
Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]
Name = Annotated[str, _matching(NAME, "up to 64 letters and digits, with . _ or - only between them")]
ProfileName = Annotated[str, _matching(r"[A-Za-z0-9][\w-]{0,63}", "named with letters, digits, _ and -")]
Word = Annotated[str, _matching(r"\w[\w.+-]*", "one word")]
ModelName = Annotated[str, _matching(r"\w[\w.+-]{0,95}", "a model's name without its org, such as Qwen3-8B")]
Version = Annotated[Text, _matching(r"\d+(\.\d+)*[\w.+]*", 'one version, such as "0.26.0"')]
PythonVersion = Annotated[Text, _matching(r"3\.[1-9]\d", 'a minor version from 3.10 on, such as "3.12"')]
ClassName = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of a class")]
ClassPath = Annotated[str, _matching(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", "written as module:Class")]
Revision = Annotated[str, _matching(r"\w[\w.+-]*(/\w[\w.+-]*)*", "a commit, a tag or a branch")]
HubModel = Annotated[str, AfterValidator(_hub_model)]
LoraSource = Annotated[Filled, AfterValidator(_lora_source)]
WheelSource = Annotated[Filled, AfterValidator(_wheel_source)]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "named like a variable")]
Argument = Annotated[Text, AfterValidator(_argument)]
RequirementText = Annotated[str, AfterValidator(requirement)]
Pattern = Annotated[Filled, AfterValidator(_pattern)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_json_schema)]
