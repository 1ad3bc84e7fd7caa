"""What a spec takes from the one that it extends."""

from __future__ import annotations

from ttbundle.spec.tables import Table, at, merged, split, without

_OF_THE_WEIGHTS = ("name", "description", "weights", "serve.served_model_name")
_OF_THE_TARGET = ("target", "packages", "adapter", "drafter", "profiles")


def inherited(parent: Table, child: Table) -> Table:
    """`child` laid over `parent`, less what it unsets and what describes something that it replaces."""
    dropped = [*child.get("unset", ())]
    if any(_differs(at(parent, key), at(child, key)) for key in (("weights", "repo"), ("weights", "path"))):
        dropped += _OF_THE_WEIGHTS
    if _differs(at(parent, ("target", "kind")) or "cpu", at(child, ("target", "kind"))):
        dropped += _OF_THE_TARGET
    return merged(without(parent, map(split, dropped)), without(child, [("extends",), ("unset",)]))


def _differs(old: object, new: object) -> bool:
    return new is not None and new != old
