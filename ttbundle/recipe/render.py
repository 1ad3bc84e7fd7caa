"""A resolved spec and its lock, as the files of a recipe. The same inputs give the same bytes."""

from collections.abc import Mapping
from pathlib import Path

from ttbundle.recipe.card import model_card
from ttbundle.recipe.tt_model import tt_model_files
from ttbundle.runtime.bundle import (
    ADAPTERS,
    CARD,
    LAUNCHER,
    LOCAL_LORA,
    LOCK,
    MAIN,
    PLAN,
    PROGRAMS,
    SPEC,
    WHEELS,
)
from ttbundle.runtime.bundle.code import code_in
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.plan import Plan
from ttbundle.spec.resolve import to_toml
from ttbundle.spec.schema import Spec

_PACKAGE = Path(__file__).parents[1]
_SHIMS = Path(__file__).with_name("shims")


def launcher_files() -> dict[str, bytes | Path]:
    """Return the files that are the same in every recipe, by their paths."""
    files: dict[str, bytes | Path] = {name: _SHIMS / name for name in PROGRAMS}
    files[MAIN] = _SHIMS / "main.py"
    files[f"{LAUNCHER}/__init__.py"] = _PACKAGE / "__init__.py"
    return files | {
        f"{LAUNCHER}/runtime/{name}": path for name, path in code_in(_PACKAGE / "runtime").items()
    }


def render(spec: Spec, plan: Plan, lock: Lock, wheels: Mapping[str, Path]) -> dict[str, bytes | Path]:
    """Return each file of the recipe, by its path. `wheels` has the lock's local wheels by file name."""
    files = launcher_files()
    if spec.adapter and spec.adapter.code:
        code = code_in(Path(spec.adapter.code))
        files |= {f"{ADAPTERS}/{spec.name}/{name}": path for name, path in code.items()}
    for name, adapter in plan.lora.items():
        files |= {f"{LOCAL_LORA}/{name}/{file}": Path(spec.lora[name], file) for file in adapter.files}
    files |= {f"{WHEELS}/{name}": path for name, path in wheels.items()}
    local = {
        each.distribution or "": f"{WHEELS}/{each.file}" for each in lock.packages if each.origin == "local"
    }
    return files | {
        **tt_model_files(plan, lock),
        SPEC: to_toml(spec, {**lock.request.hub_wheels, **local}),
        CARD: model_card(plan, lock).encode(),
        LOCK: lock.to_bytes(),
        PLAN: plan.to_bytes(),
    }
