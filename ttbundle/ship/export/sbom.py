"""A CycloneDX bill of materials. It has no time or host in it, so one recipe always gives the same bytes."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from ttbundle import __version__
from ttbundle.runtime.base import hub
from ttbundle.runtime.base.files import json_bytes
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.bundle import LOCAL_LORA, LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.ship.export.service import Export
from ttbundle.spec.model import hub_licence

_NOT_STATED = "not stated"
_ROOT = "bundle"

Component = dict[str, Any]


def sbom(bundle: Bundle, *, ask_hub: bool = False) -> Export:
    """Return a bundle's CycloneDX document. `ask_hub` looks up the licences that the spec leaves out."""
    plan, lock = bundle.plan, bundle.lock
    roles = _roles(plan)
    licences = {ref: plan.weights.license if ref == plan.weights.hub else None for ref in roles}
    if ask_hub:
        licences = {ref: known or hub_licence(hub.repo_info(ref)) for ref, known in licences.items()}
    components = [
        *_local_weights(plan),
        *_local_lora(plan),
        *(_model(ref, roles[ref], licences[ref]) for ref in roles),
        *_adapter(plan, read_recipe_files(bundle.root)),
        *(_unpinned(name, source) for name, source in sorted(lock.unpinned.items())),
        *map(_package, sorted(lock.packages, key=lambda each: (each.name, each.origin))),
    ]
    floating = [*lock.unpinned, *(str(ref) for ref in roles if not hub.is_commit(ref.revision))]
    body = {
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "ttbundle", "version": __version__}]},
            "component": _component(
                "application", _ROOT, plan.name, properties={"target": plan.kind, "lock": lock.digest}
            ),
        },
        "components": components,
        "dependencies": [{"ref": _ROOT, "dependsOn": [each["bom-ref"] for each in components]}],
    }
    if floating:
        body["compositions"] = [{"aggregate": "incomplete", "assemblies": [_ROOT]}]
    serial = uuid.uuid5(uuid.NAMESPACE_OID, digest_of(body)).urn
    head = {"bomFormat": "CycloneDX", "specVersion": "1.6", "serialNumber": serial, "version": 1}
    notes = []
    if floating:
        notes.append(f"Incomplete, as these are not pinned yet: {', '.join(floating)}.")
    if unknown := [ref.repo for ref, licence in licences.items() if not licence]:
        remedy = "" if ask_hub else " --ask-hub reads it from the model's card."
        notes.append(f"No licence is stated for {', '.join(unknown)}.{remedy}")
    return Export(json_bytes(head | body).decode(), notes)


def _roles(plan: Plan) -> dict[HubRef, list[str]]:
    """Each repo of the Hub that some profile reads, with what for."""
    uses = [
        (plan.weights.hub, "weights"),
        (plan.weights.config_from, "config"),
        *((each.drafter.weights, "drafter") for each in plan.profiles.values() if each.drafter),
        *((adapter.hub, "lora") for adapter in plan.lora.values()),
    ]
    return {ref: sorted({role for other, role in uses if other == ref}) for ref, _ in uses if ref}


def _component(
    kind: str,
    key: str,
    name: str,
    *,
    licence: str | None = None,
    sha256: str | None = None,
    properties: Mapping[str, str] = {},
    **fields: object,
) -> Component:
    optional = {
        **fields,
        "hashes": sha256 and [{"alg": "SHA-256", "content": sha256}],
        "licenses": licence and [_licence(licence)],
        "properties": [
            {"name": f"ttbundle:{key}", "value": text} for key, text in properties.items() if text
        ],
    }
    return {"type": kind, "bom-ref": key, "name": name, **{k: v for k, v in optional.items() if v}}


def _licence(text: str) -> dict[str, object]:
    """Describe a licence. The Hub writes SPDX's names in lower case, and has some of its own."""
    try:
        return {"expression": canonicalize_license_expression(text)}
    except InvalidLicenseExpression:
        return {"license": {"name": text}}


def _hub_purl(repo: str, commit: str) -> str:
    return f"pkg:huggingface/{quote(repo)}@{commit}"


def _model(ref: HubRef, roles: list[str], licence: str | None) -> Component:
    pinned = hub.is_commit(ref.revision)
    return _component(
        "machine-learning-model",
        f"model:{ref}",
        ref.repo,
        version=ref.revision,
        purl=pinned and _hub_purl(ref.repo, ref.revision),
        licence=licence,
        properties={
            "role": ", ".join(roles),
            "unpinned": "" if pinned else f"hf://{ref}",
            "licence": "" if licence else _NOT_STATED,
        },
    )


def _files(digests: Mapping[str, str]) -> list[Component]:
    return [_component("file", f"file:{name}", name, sha256=digests[name]) for name in sorted(digests)]


def _local_weights(plan: Plan) -> Iterator[Component]:
    weights = plan.weights
    if weights.hub is None:
        yield _component(
            "machine-learning-model",
            "model:local",
            plan.name,
            components=_files({f"{LOCAL_WEIGHTS}/{name}": sha256 for name, sha256 in weights.files.items()}),
            licence=weights.license,
            properties={"role": "weights", "licence": "" if weights.license else _NOT_STATED},
        )


def _local_lora(plan: Plan) -> Iterator[Component]:
    for name, adapter in plan.lora.items():
        if files := {f"{LOCAL_LORA}/{name}/{file}": sha256 for file, sha256 in adapter.files.items()}:
            yield _component(
                "machine-learning-model",
                f"lora:{name}",
                name,
                components=_files(files),
                properties={"role": "lora"},
            )


def _adapter(plan: Plan, recipe: Mapping[str, str]) -> Iterator[Component]:
    if plan.adapter:
        code = {name: sha256 for name, sha256 in recipe.items() if name.startswith("vllm_models/")}
        yield _component(
            "library",
            "adapter",
            plan.adapter.main_class,
            components=_files(code),
            properties={"role": "adapter"},
        )


def _unpinned(name: str, source: str) -> Component:
    return _component("library", f"unpinned:{name}", name, properties={"unpinned": source})


def _package(package: Package) -> Component:
    return _component(
        "library",
        f"{package.origin}:{package.name}",
        package.name,
        version=package.version,
        purl=_purl(package),
        licence=package.license,
        sha256=package.sha256,
        properties={"file": package.file, "provides": package.provides},
    )


def _purl(package: Package) -> str:
    """Make a package's URL, such that no scanner takes an author's wheel for the index's package."""
    release = f"{quote(package.name)}@{quote(package.version)}"
    if package.origin == "index":
        return f"pkg:pypi/{release}"
    if package.origin == "conda":
        subdir, _, archive = package.file.partition("/")
        kind = "conda" if archive.endswith(".conda") else "tar.bz2"
        build = quote(archive.removesuffix(f".{kind}").rpartition("-")[2])
        return f"pkg:conda/{release}?build={build}&channel=conda-forge&subdir={subdir}&type={kind}"
    if package.origin == "hub":
        repo, _, rest = package.file.partition("@")
        commit, _, path = rest.partition("/")
        return f"{_hub_purl(repo, commit)}#{quote(path)}"
    return f"pkg:generic/{release}?checksum=sha256:{package.sha256}"
