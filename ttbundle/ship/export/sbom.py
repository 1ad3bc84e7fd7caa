"""A CycloneDX bill of materials. It has no time or host in it, so the same files give the same bytes."""

import uuid
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from ttbundle import __version__
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.hub import HubRef, is_commit
from ttbundle.runtime.base.hub.client import repo_info
from ttbundle.runtime.base.records import json_bytes
from ttbundle.runtime.bundle import ADAPTERS, LOCAL_LORA, LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.code import code_in
from ttbundle.runtime.bundle.lockfile import Package
from ttbundle.runtime.packages.additions import additions_in
from ttbundle.runtime.weights.folders import Place, places
from ttbundle.runtime.weights.marker import Digests
from ttbundle.ship.export.service import Export
from ttbundle.spec.model import hub_licence

_MODEL = "machine-learning-model"
_ROOT = "bundle"

Component = dict[str, Any]


def sbom(bundle: Bundle, *, ask_hub: bool = False) -> Export:
    """Return a bundle's CycloneDX document. `ask_hub` looks up the licences that the spec leaves out."""
    plan, lock = bundle.plan, bundle.lock
    uses = plan.hub_sources
    roles = {ref: sorted({role for other, role in uses if other == ref}) for ref, _ in uses}
    licences = {ref: plan.weights.license if ref == plan.weights.hub else None for ref in roles}
    if ask_hub:
        licences = {ref: known or hub_licence(repo_info(ref)) for ref, known in licences.items()}
    prepared = {
        each.folder: each for profile in plan.profiles.values() for each in places(bundle, profile, {})
    }
    unconfirmed = {
        ref
        for source, _, marker in prepared.values()
        if marker and marker.from_cache_alone
        for ref in source
        if isinstance(ref, HubRef)
    }
    components = [
        *_local(bundle),
        *(_model(ref, roles[ref], licences[ref], ref in unconfirmed) for ref in roles),
        *(each for place in prepared.values() for each in _differing(bundle, place)),
        *(
            _component("library", f"unpinned:{name}", name, {"unpinned": source})
            for name, source in sorted(lock.unpinned.items())
        ),
        *map(_package, sorted(lock.packages, key=lambda each: (each.name, each.origin))),
    ]
    floating = [*lock.unpinned, *(str(ref) for ref in roles if not is_commit(ref.revision))]
    body = {
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "ttbundle", "version": __version__}]},
            "component": _component(
                "application", _ROOT, plan.name, {"target": plan.kind, "lock": lock.digest}
            ),
        },
        "components": components,
        "dependencies": [{"ref": _ROOT, "dependsOn": [each["bom-ref"] for each in components]}],
    }
    notes = [f"{name} was added to venv/ by hand, and is not listed." for name in additions_in(bundle)]
    notes += sorted(
        f"{ref} is listed by its files, as the Hub has not confirmed them." for ref in unconfirmed
    )
    if floating:
        body["compositions"] = [{"aggregate": "incomplete", "assemblies": [_ROOT]}]
        notes.append(f"Incomplete, as these are not pinned yet: {', '.join(floating)}.")
    serial = uuid.uuid5(uuid.NAMESPACE_OID, digest_of(body)).urn
    head = {"bomFormat": "CycloneDX", "specVersion": "1.6", "serialNumber": serial, "version": 1}
    if unknown := [ref.repo for ref, licence in licences.items() if not licence]:
        remedy = "" if ask_hub else " --ask-hub reads it from the model's card."
        notes.append(f"No licence is stated for {', '.join(unknown)}.{remedy}")
    return Export(json_bytes(head | body).decode(), notes)


def _component(kind: str, key: str, name: str, properties: Mapping[str, str], **fields: Any) -> Component:
    """Make a component, and leave out what is empty. A `licence` and a `sha256` get CycloneDX's form."""
    licence, sha256 = fields.pop("licence", None), fields.pop("sha256", None)
    if kind == _MODEL and not licence:
        properties = {**properties, "licence": "not stated"}
    fields |= {
        "hashes": sha256 and [{"alg": "SHA-256", "content": sha256}],
        "licenses": licence and [_licence(licence)],
        "properties": [
            {"name": f"ttbundle:{key}", "value": text} for key, text in properties.items() if text
        ],
    }
    return {"type": kind, "bom-ref": key, "name": name, **{k: v for k, v in fields.items() if v}}


def _licence(text: str) -> dict[str, object]:
    """Describe a licence. The Hub writes SPDX's names in lower case, and has some of its own."""
    try:
        return {"expression": canonicalize_license_expression(text)}
    except InvalidLicenseExpression:
        return {"license": {"name": text}}


def _model(ref: HubRef, roles: list[str], licence: str | None, unconfirmed: bool) -> Component:
    properties, fields = {"role": ", ".join(roles)}, {"version": ref.revision}
    if not is_commit(ref.revision):
        properties["unpinned"] = f"hf://{ref}"
    elif unconfirmed:
        properties["unconfirmed"], fields = f"hf://{ref}", {}
    else:
        fields["purl"] = f"pkg:huggingface/{ref}"
    return _component(_MODEL, f"model:{ref}", ref.repo, properties, licence=licence, **fields)


def _differing(bundle: Bundle, place: Place) -> Iterator[Component]:
    """Yield a component for the served weight files that differ from their source or are unconfirmed."""
    source, folder, marker = place
    if marker:
        vouched = {} if marker.from_cache_alone else marker.digests
        found = dict(Digests.of(bundle.state, folder, marker).hash_all().items() - vouched.items())
        if files := _files(folder.name, found):
            properties = {"in-place-of": str(source)}
            yield _component("data", f"served:{folder.name}", folder.name, properties, components=files)


def _local(bundle: Bundle) -> Iterator[Component]:
    """Yield the weights, LoRA adapters and code that are stored in the bundle, each with its files."""
    plan, weights = bundle.plan, bundle.plan.weights
    if files := _files(LOCAL_WEIGHTS, weights.files):
        yield _component(
            _MODEL, "model:local", plan.name, {"role": "weights"}, components=files, licence=weights.license
        )
    for name, adapter in plan.lora.items():
        if files := _files(f"{LOCAL_LORA}/{name}", adapter.files):
            yield _component(_MODEL, f"lora:{name}", name, {"role": "lora"}, components=files)
    if plan.adapter:
        # Hash the adapter's files now, since they may have been edited after the build.
        code = {name: sha256_file(path) for name, path in code_in(bundle.root / ADAPTERS).items()}
        yield _component(
            "library",
            "adapter",
            plan.adapter.main_class,
            {"role": "adapter"},
            components=_files(ADAPTERS, code),
        )


def _files(folder: str, digests: Mapping[str, str]) -> list[Component]:
    paths = {f"{folder}/{name}": digests[name] for name in sorted(digests)}
    return [_component("file", f"file:{path}", path, {}, sha256=sha256) for path, sha256 in paths.items()]


def _package(package: Package) -> Component:
    return _component(
        "library",
        f"{package.origin}:{package.name}",
        package.name,
        {"file": package.file, "provides": package.provides},
        version=package.version,
        purl=_purl(package),
        licence=package.license,
        sha256=package.sha256,
    )


def _purl(package: Package) -> str:
    """Return a package's purl. Only an index package gets pkg:pypi, so that scanners confuse no other."""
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
        return f"pkg:huggingface/{repo}@{commit}#{quote(path)}"
    return f"pkg:generic/{release}?checksum=sha256:{package.sha256}"
