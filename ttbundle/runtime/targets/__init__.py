"""One module for each kind of hardware. Each has a `TARGET` that fits `base.Target`."""

from __future__ import annotations

from importlib import import_module

from ttbundle.runtime.targets.interface import Target


def target_for(kind: str) -> Target:
    target: Target = import_module(f"{__name__}.{kind}").TARGET
    return target
