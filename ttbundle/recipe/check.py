"""What `list` and `check` say of a spec."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ttbundle.recipe.build import weights_files
from ttbundle.recipe.local_wheels import check_source
from ttbundle.recipe.locking import request_of
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tables import dotted
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import LoadedSpec, load_spec
from ttbundle.spec.paths import local_paths
from ttbundle.spec.problems import InvalidSpec, Problem
from ttbundle.spec.resolve import to_plan


def summary(ref: str) -> dict[str, Any]:
    """Return what a valid spec serves, and on what."""
    loaded = load_spec(ref)
    spec, plan = loaded.spec, to_plan(loaded.spec, {})
    if problems := list(_source_problems(loaded)):
        raise InvalidSpec(problems)
    return {
        "name": spec.name,
        "description": spec.description,
        "file": str(loaded.lineage[0]),
        "target": spec.target.kind,
        "mesh": spec.target.mesh,
        "hardware": target_for(plan.kind).describe(plan.profile(DEFAULT_PROFILE)).label or plan.kind,
        "weights": str(plan.weights.hub or spec.weights.path),
        "license": spec.weights.license,
        "profiles": list(plan.profiles),
    }


def _source_problems(loaded: LoadedSpec) -> Iterator[Problem]:
    """Yield the problems inside the local weights and wheel sources, which `load_spec` does not open."""
    for key, text in local_paths(loaded.spec.written(), Path("/")):
        try:
            if key[0] == "weights":
                weights_files(loaded.spec, Path(text))
            elif key[0] == "packages":
                check_source(str(key[-1]), Path(text), request_of(loaded.spec))
        except (Failure, OSError) as error:
            yield Problem.of(key, error, str(loaded.lineage[0]))


def catalog_summaries() -> list[dict[str, Any]]:
    """Return a summary of each spec that ships with ttbundle."""
    return [summary(str(path)) for path in catalog().values()]


def supported_models(environ: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the models that each target's vendor supports."""
    return [model._asdict() for target in TARGETS.values() for model in target.list_supported(environ)]


def verdict(ref: str) -> dict[str, Any]:
    """Return a spec's summary, or its problems, as `check --json` prints them."""
    try:
        return {"ok": True, "problems": [], **summary(ref)}
    except InvalidSpec as error:
        problems = [
            {"file": each.file, "key": dotted(each.key), "message": each.message} for each in error.problems
        ]
        return {"ok": False, "problems": problems}
