"""What `list` and `check` say of a spec."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.tables import dotted
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.runtime.weights.checks import require_within_limits
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec
from ttbundle.spec.problems import InvalidSpec, Problem
from ttbundle.spec.resolve import to_plan


def summary(ref: str) -> dict[str, Any]:
    """Return what a valid spec serves, and on what."""
    loaded = load_spec(ref)
    spec, plan = loaded.spec, to_plan(loaded.spec, {})
    try:
        if spec.weights.path:
            require_within_limits(Path(spec.weights.path))
    except Failure as failure:
        problem = Problem(("weights", "path"), f"cannot be used: {failure.message}", str(loaded.lineage[0]))
        raise InvalidSpec([problem]) from None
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


def catalog_summaries() -> list[dict[str, Any]]:
    """Return a summary of each spec that ships with ttbundle."""
    return [summary(str(path)) for path in catalog().values()]


def supported_models(environ: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the models that each target's makers support."""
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
