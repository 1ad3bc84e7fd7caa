"""What `list` and `check` say of a spec."""

from __future__ import annotations

from typing import Any

from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE
from ttbundle.runtime.targets import target_for
from ttbundle.spec.catalog import catalog
from ttbundle.spec.load import load_spec
from ttbundle.spec.problems import InvalidSpec
from ttbundle.spec.resolve import to_plan
from ttbundle.spec.tables import dotted


def summary(ref: str) -> dict[str, Any]:
    loaded = load_spec(ref)
    spec, plan = loaded.spec, to_plan(loaded.spec, {})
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
    return [summary(str(path)) for path in catalog().values()]


def verdict(ref: str) -> dict[str, Any]:
    try:
        return {"ok": True, "problems": [], **summary(ref)}
    except InvalidSpec as error:
        problems = [
            {"file": each.file, "key": dotted(each.key), "message": each.message} for each in error.problems
        ]
        return {"ok": False, "problems": problems}
