"""The table of targets. All that differs by hardware is reached through it, and only it imports a target."""

from collections.abc import Mapping

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.targets.cpu import Cpu
from ttbundle.runtime.targets.cuda import Cuda
from ttbundle.runtime.targets.interface import Target
from ttbundle.runtime.targets.tenstorrent import Tenstorrent

TARGETS: Mapping[str, Target] = {
    target.kind: target
    for target in (
        Cpu(),
        Cuda(),
        Tenstorrent(),
    )
}
DEFAULT_KIND = Cpu.kind
TARGET_OPTIONS = {option.flag: option for target in TARGETS.values() for option in target.options}
"""The options of run.sh that only some targets take."""


def target_for(kind: str) -> Target:
    """Return the target that a spec or a bundle names."""
    if kind not in TARGETS:
        raise Failure(f"this ttbundle does not know the target {kind!r}", "Upgrade ttbundle.")
    return TARGETS[kind]


def kinds_taking(key: str) -> list[str]:
    """Return the targets that take a spec's key, such as "target.mesh" or "adapter"."""
    return [kind for kind, target in TARGETS.items() if target.takes(key)]
