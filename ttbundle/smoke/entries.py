"""Which tests a run has."""

from __future__ import annotations

from collections import Counter

from pydantic import ValidationError

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.spec.schema import Smoke

_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
# Room for a model that reasons before it answers.
_TIMEOUT = {"timeout": 300}
_BUILT_IN: tuple[dict[str, object], ...] = (
    {"name": "capital", "prompt": "What is the capital of France?", "expect": "Paris"},
    {"name": "opposite", "prompt": "What is the opposite of hot? Be brief.", "expect": "(?i)cold|cool"},
    {
        "name": "json",
        "tier": "full",
        "prompt": "Name a city, in JSON.",
        "json_schema": _CITY | {"additionalProperties": False},
    },
)
_TOOL: dict[str, object] = {
    "name": "tool",
    "tier": "full",
    "prompt": "What is the weather in Paris now? Use the tool.",
    "tool": {"name": "get_weather", "description": "The weather in a city now.", "parameters": _CITY},
}


def entries_of(plan: Plan) -> list[Smoke]:
    """Every entry of every tier, or a failure that names all that is wrong with them."""
    parses_tools = all(profile.serve.get("tool_call_parser") for profile in plan.profiles.values())
    built_in = [{**entry, **_TIMEOUT} for entry in (*_BUILT_IN, *([_TOOL] if parses_tools else []))]
    entries, problems = [], []
    for index, data in enumerate(plan.smoke or built_in):
        try:
            entries.append(Smoke.model_validate(data))
        except ValidationError as error:
            problems += [
                f"{'.'.join([f'smoke[{index}]', *map(str, each['loc'])])}: "
                + each["msg"].removeprefix("Value error, ")
                for each in error.errors()
            ]
    names = Counter(entry.name for entry in entries)
    problems += [f"{count} tests are named {name}" for name, count in names.items() if count > 1]
    if problems:
        raise BadUsage(
            "\n  ".join([f"{plan.name} has smoke tests that cannot run:", *problems]),
            "Mend the spec, and make the bundle again with `ttbundle build`.",
        )
    return entries


def why_skipped(entry: Smoke, tier: str, chips: int | None = None) -> str:
    """Empty for an entry that runs. `chips` is None until there is a server to ask."""
    if entry.tier == "full" and tier != "full":
        return "it is in the full tier"
    if chips is not None and chips < entry.min_chips:
        return f"it has min_chips = {entry.min_chips}, and the server has {chips}"
    return ""
