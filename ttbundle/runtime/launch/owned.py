"""What the launcher decides, and so a spec may not set. Each entry says what to do instead."""

from __future__ import annotations

from collections.abc import Mapping

from ttbundle.runtime.engine.owned import VARIABLES as ENGINE_VARIABLES
from ttbundle.runtime.targets import TARGETS

_STATE = "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes"
_CALLER = "set it in the caller's environment"

_VARIABLES: Mapping[str, str] = {
    **dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"), _STATE),
    **dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), _CALLER),
    **dict.fromkeys(("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "log in on the host: a bundle holds no token"),
    "PATH": "add the program's package under packages.requirements",
    "PYTHONPATH": "set adapter.code, or add a wheel under packages.wheels",
    "PYTHONHOME": "set packages.python",
    "LD_PRELOAD": "set it in the caller's environment, and the launcher adds the target's libraries",
    "LD_LIBRARY_PATH": "ship the library in a wheel under packages.wheels",
    "MODEL_WEIGHTS_DIR": "set weights.repo or weights.path",
    "TT_MODEL_WEIGHTS_REVISION": "set weights.revision",
    **ENGINE_VARIABLES,
}


def owned_variable(name: str, kind: str | None = None) -> str | None:
    """Say what to do instead, if the launcher sets this variable for that kind of target, or for any."""
    if name.startswith("TTBUNDLE_"):
        return _CALLER
    tables = [target.owned_variables for target in TARGETS.values() if kind in (None, target.kind)]
    return next((table[name] for table in (_VARIABLES, *tables) if name in table), None)
