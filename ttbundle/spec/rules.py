"""Checking a whole spec: its types, what may never enter a bundle, and the rules between its keys."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, time
from os.path import normpath
from pathlib import PurePath

from pydantic import ValidationError

from ttbundle.runtime.base.secrets import has_secret, is_secret_variable
from ttbundle.runtime.base.tables import Key, Table, at, nested_items, split, without
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE
from ttbundle.runtime.engine.arguments import split_options
from ttbundle.runtime.engine.owned import owned_argument
from ttbundle.runtime.launch.environment import owned_variable
from ttbundle.runtime.targets import kinds_taking, target_for
from ttbundle.runtime.weights.lora import MERGE
from ttbundle.spec.problems import Problem, from_validation, near_miss
from ttbundle.spec.resolve import SHARED_TARGET_KEYS, profile_settings, target_keys, to_profile
from ttbundle.spec.schema import Override, Serve, Spec

_OTHER_TARGET = "applies only with target.kind = "
_STAND_INS = {"name": "x", "weights": {"repo": "x/x"}}


def checked(data: Table) -> tuple[Spec | None, list[Problem]]:
    """Return the spec and no problems, or None and every problem."""
    problems = list(value_problems(data))
    spec, invalid = _validated(data)
    problems += _unreported(invalid, problems)
    # Drop what is wrong and try again, so that a typo does not hide a broken rule.
    while not spec:
        faulty = [each.key if at(data, each.key) is not None else each.key[:1] for each in invalid]
        rest = _STAND_INS | without(data, faulty)
        if rest == data:
            return None, problems
        data = rest
        spec, invalid = _validated(data)
    problems += _unreported(list(_rule_problems(spec)), problems)
    return None if problems else spec, problems


def unset_problems(unset: Sequence[str], table: Table, place: Key) -> Iterator[Problem]:
    """Yield a problem for each key in `unset` that `table` does not have, or may not lose."""
    for name in unset:
        key = split(name)
        if name == "drafter":
            yield Problem(place, "cannot drop the drafter, which a model may have on; write drafter = false")
        elif at(table, key) is None:
            siblings = at(table, key[:-1])
            hint = near_miss(str(key[-1]), siblings) if isinstance(siblings, dict) else ""
            yield Problem(place, f"names {name}, which is not inherited{hint}")


def _validated(data: Table) -> tuple[Spec | None, list[Problem]]:
    """Return the spec, or the problems with its keys and their types."""
    try:
        return Spec.model_validate(data), []
    except ValidationError as error:
        return None, from_validation(error)


def _unreported(new: list[Problem], old: list[Problem]) -> list[Problem]:
    """Return the `new` problems, except those on a key that `old` reports or on that key's table."""
    faulty = {each.key for each in old} | {each.key[:-1] for each in old if isinstance(each.key[-1], str)}
    if any(each.key in (("target",), ("target", "kind")) for each in old):
        new = [each for each in new if not each.message.startswith(_OTHER_TARGET)]
    return [each for each in new if each.key not in faulty]


def value_problems(data: Table) -> Iterator[Problem]:
    """Yield a problem for each value that may never enter a bundle, such as a secret."""
    for key, value in nested_items(data):
        text = value if isinstance(value, str) else ""
        if is_secret_variable(str(key[-1]), text) if key[-2:-1] == ("env",) else has_secret(text):
            yield Problem(
                key, "contains a secret, and bundles get shared; leave it out, and give it on the host"
            )
        elif value is None:
            yield Problem(key, "is null, which TOML cannot contain")
        elif "\0" in text:
            yield Problem(key, "contains a NUL character")
        elif isinstance(value, date | time) or (isinstance(value, float) and not math.isfinite(value)):
            yield Problem(key, "cannot be a date, a time, inf or nan; put text in quotes")
        elif isinstance(value, int) and abs(value) >= 2**64:
            yield Problem(key, "is too large a number; put text in quotes")


def _rule_problems(spec: Spec) -> Iterator[Problem]:
    weights = spec.weights
    if bool(weights.repo) == bool(weights.path):
        yield Problem(("weights",), "needs either repo or path, and not both")
    if weights.revision and weights.path:
        yield Problem(("weights", "revision"), "applies to weights.repo only")
    if weights.revision and "@" in (weights.repo or ""):
        yield Problem(("weights", "revision"), "differs from the one in weights.repo; keep one")
    code = spec.adapter and spec.adapter.code
    if code and weights.path and PurePath(normpath(weights.path)).is_relative_to(normpath(code)):
        yield Problem(("adapter", "code"), "contains the weights too; give the code a folder of its own")
    if DEFAULT_PROFILE in spec.profiles:
        yield Problem(("profiles", DEFAULT_PROFILE), "is the name of the spec's own settings; choose another")
    written = spec.written()
    for name, override in spec.profiles.items():
        yield from unset_problems(override.unset, written, ("profiles", name, "unset"))
        for key in override.unset:
            table, _, inner = key.partition(".")
            if table not in Override.model_fields or (table == "target" and inner in SHARED_TARGET_KEYS):
                yield Problem(("profiles", name, "unset"), f"names {key}, which all profiles share")
    settings = dict(profile_settings(spec))
    yield from _profiles_problems(spec, settings)
    names = Counter(entry.name for entry in spec.smoke)
    parses_tools = any(each.serve.tool_call_parser for each in settings.values())
    yield from _lora_problems(spec, settings.values())
    for index, entry in enumerate(spec.smoke):
        if names[entry.name] > 1:
            yield Problem(("smoke", index, "name"), "is also the name of another test")
        if entry.tool and not parses_tools:
            yield Problem(("smoke", index, "tool"), "needs serve.tool_call_parser")


def _lora_problems(spec: Spec, profiles: Collection[Override]) -> Iterator[Problem]:
    # vLLM applies LoRA to its own layers, and a target that takes [adapter] runs other code in their place.
    if spec.lora and target_for(spec.target.kind).takes("adapter"):
        yield Problem(("lora",), f"cannot be served on the target {spec.target.kind}; {MERGE}")
    for name in spec.lora.keys() & {each.serve.served_model_name or spec.name for each in profiles}:
        yield Problem(("lora", name), "is also the id of the model itself; choose another name")


def _profiles_problems(spec: Spec, profiles: Mapping[str, Override]) -> Iterator[Problem]:
    """Yield each profile's problems. An inherited problem is reported once, at the top-level key."""
    inherited: set[Problem] = set()
    for name, settings in profiles.items():
        for problem in _settings_problems(spec, name, settings):
            if name == DEFAULT_PROFILE:
                inherited.add(problem)
                yield problem
            elif problem not in inherited:
                yield Problem(("profiles", name, *problem.key), problem.message)


def _settings_problems(spec: Spec, name: str, settings: Override) -> Iterator[Problem]:
    target = target_for(spec.target.kind)
    for variable in settings.env:
        if advice := owned_variable(variable, target.kind):
            yield Problem(("env", variable), f"cannot be set in a spec: {advice}")
    yield from _argument_problems(settings.serve)
    tables = {"adapter": spec.adapter, "drafter": settings.drafter}
    for key in (*(f"target.{each}" for each in target_keys(spec, settings)), *filter(tables.get, tables)):
        if not target.takes(key):
            yield Problem(split(key), _OTHER_TARGET + " or ".join(f'"{kind}"' for kind in kinds_taking(key)))
    if target.takes("drafter") and settings.drafter and not settings.drafter.weights:
        yield Problem(("drafter", "weights"), "is required")
    for key, message in target.problems(to_profile(spec, name, settings)):
        yield Problem(split(key), message if message.startswith(("is ", "must ")) else f"is wrong: {message}")


def _argument_problems(serve: Serve) -> Iterator[Problem]:
    place = ("serve", "args")
    owned = dict(owned_argument(serve.args))
    for flag, advice in owned.items():
        yield Problem(place, f"cannot contain {flag}: {advice}")
    for flag in (option.flag for option in split_options(serve.args)):
        key = flag[2:].replace("-", "_").removeprefix("no_")
        if key in serve.model_fields_set - {"args"} and flag not in owned:
            yield Problem(place, f"contains {flag}, which serve.{key} also sets; keep serve.{key}")
