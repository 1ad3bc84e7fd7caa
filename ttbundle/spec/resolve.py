"""What a checked spec resolves to: its Hub sources, the launcher's plan, and bundle.toml."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

import tomli_w

from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.tables import Key, Table, at, merged, split, without
from ttbundle.runtime.bundle import ADAPTERS, LOCAL_LORA, LOCAL_WEIGHTS, plan
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, UNNAMED, Plan, Profile
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.weights.lora import local_adapter_files
from ttbundle.spec.schema import FORMAT, Drafter, Hardware, Override, Spec, Target
from ttbundle.spec.values import folder_name, hub_ref, is_lora_path

SHARED_TARGET_KEYS = frozenset(Target.model_fields) - frozenset(Hardware.model_fields)
"""The keys under [target] that no profile may change."""
_REVISION: Key = ("weights", "revision")


def hub_refs(spec: Spec) -> list[HubRef]:
    """List the Hub repos of the weights, their config, every profile's drafter and the LoRA adapters."""
    return list(dict.fromkeys(_hub_places(spec).values()))


def pinned(spec: Spec, commits: Mapping[str, str]) -> Spec:
    """Return the spec with its Hub revisions replaced by `commits`, which is keyed by `repo@revision`."""
    data = spec.written()
    for key, ref in _hub_places(spec).items():
        revision = commits.get(str(ref), ref.revision)
        at(data, key[:-1])[key[-1]] = revision if key == _REVISION else f"{ref.repo}@{revision}"
    return Spec.model_validate(data)


def _hub_places(spec: Spec) -> dict[Key, HubRef]:
    """Return each key that chooses a revision on the Hub, with its repo."""
    data, weights = spec.written(), spec.weights
    keys: list[Key] = [("weights", "config_from"), ("drafter", "weights")]
    keys += [("profiles", name, "drafter", "weights") for name in spec.profiles]
    keys += [("lora", name) for name, text in spec.lora.items() if not is_lora_path(text)]
    own = {_REVISION: HubRef(weights.repo, weights.revision or "main")} if weights.repo else {}
    return own | {key: hub_ref(text) for key in keys if (text := at(data, key))}


def model_name(spec: Spec) -> str:
    """Return the name that the model's code sees: the spec's choice, or that of the model's source."""
    weights = spec.weights
    if weights.model_name:
        return weights.model_name
    if repo := weights.config_from or weights.repo:
        return hub_ref(repo).repo.partition("/")[2]
    name = folder_name(PurePath(os.path.abspath(weights.path or "")))  # noqa: PTH100 - a link keeps its name
    return re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII).strip(".+-")[:96] or UNNAMED


def to_plan(spec: Spec, local_files: Mapping[str, str]) -> Plan:
    """Return the launcher's plan. `local_files` has the sha256 of each file of local weights."""
    places = _hub_places(spec)
    return Plan(
        name=spec.name,
        kind=spec.target.kind,
        weights=plan.Weights(
            hub=places.get(_REVISION),
            files=dict(sorted(local_files.items())),
            config_from=places.get(("weights", "config_from")),
            license=spec.weights.license,
            model_name=model_name(spec),
        ),
        profiles={name: to_profile(spec, name, settings) for name, settings in profile_settings(spec)},
        adapter=plan.Adapter(spec.adapter.arch, spec.adapter.main_class) if spec.adapter else None,
        smoke=[entry.model_dump(exclude_none=True) for entry in spec.smoke],
        task=spec.task,
        lora={name: _lora(text) for name, text in spec.lora.items()},
    )


def _lora(source: str) -> plan.Weights:
    if not is_lora_path(source):
        return plan.Weights(hub_ref(source))
    return plan.Weights(
        None, {name: sha256_file(Path(source, name)) for name in local_adapter_files(Path(source))}
    )


def to_toml(spec: Spec, wheels: Mapping[str, str]) -> bytes:
    """Return bundle.toml: the whole spec in one file, with its local paths pointing into the bundle."""
    data = without(spec.written(), [("packages", "wheels")])
    if spec.weights.path:
        data["weights"] |= {"path": LOCAL_WEIGHTS, "model_name": model_name(spec)}
        data = Spec.model_validate(data).written()  # Order the keys as a rebuild from this file will.
    if spec.adapter and spec.adapter.code:
        data["adapter"]["code"] = f"{ADAPTERS}/{spec.name}"
    for name, source in spec.lora.items():
        data["lora"][name] = f"./{LOCAL_LORA}/{name}" if is_lora_path(source) else source
    if wheels:
        data = merged(data, {"packages": {"wheels": dict(sorted(wheels.items()))}})
    return dump_toml(data).encode()


def dump_toml(data: Table) -> str:
    """Return a spec's tables as TOML, in the schema's order."""
    data = data | {"format": FORMAT}
    return tomli_w.dumps({key: data[key] for key in Spec.model_fields if data.get(key) not in (None, {}, [])})


def profile_settings(spec: Spec) -> Iterator[tuple[str, Override]]:
    """Yield each profile's name and full settings: the spec's own, with the profile's merged over them."""
    base = spec.model_dump(exclude_unset=True, include=set(Override.model_fields))
    base = without(base, [("target", key) for key in SHARED_TARGET_KEYS])
    for name, override in ({DEFAULT_PROFILE: Override()} | spec.profiles).items():
        kept = without(base, map(split, override.unset))
        yield name, Override.model_validate(merged(kept, override.written()))


def target_keys(spec: Spec, settings: Override) -> Table:
    """Return the [target] keys that a profile sets or inherits, except `kind`."""
    keys: Table = spec.target.model_dump(include=SHARED_TARGET_KEYS - {"kind"}, exclude_defaults=True)
    keys.update(settings.target.model_dump(exclude_defaults=True))
    return keys


def to_profile(spec: Spec, name: str, settings: Override) -> Profile:
    """Return a profile as the launcher reads it, given its settings in full."""
    target, drafter = target_for(spec.target.kind), settings.drafter
    keys = target_keys(spec, settings)
    profile = Profile(
        name=name,
        arch=keys.pop("arch", None),
        mesh=keys.pop("mesh", None),
        config=keys.pop("config", {}),
        hardware=keys,
        serve=settings.serve.model_dump(exclude_none=True, exclude={"args"}),
        args=settings.serve.args,
        env=settings.env,
        drafter=plan.Drafter(weights=hub_ref(drafter.weights), **drafter.model_dump(exclude={"weights"}))
        if drafter and drafter.weights
        else None,
        # There is only one kind of drafter, so `drafter = false` always turns off the default kind.
        drafter_off=Drafter().kind if drafter is False and target.takes("drafter") else None,
    )
    return target.with_defaults(profile)
