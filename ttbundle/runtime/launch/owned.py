"""What the launcher decides, and so a spec may not set. Each entry says what to do instead."""

from __future__ import annotations

from collections.abc import Mapping

from ttbundle.runtime.engine.owned import VARIABLES as ENGINE_VARIABLES
from ttbundle.runtime.targets.tenstorrent.owned import VARIABLES as TENSTORRENT_VARIABLES

_STATE = "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes"
_CALLER = "set it in the caller's environment"

_VARIABLES: Mapping[str, str] = {
    **dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"), _STATE),
    **dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), _CALLER),
    **dict.fromkeys(("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "log in on the host: a bundle holds no token"),
    "PATH": "add the program's package under packages.requirements",
    "PYTHONPATH": "set adapter.code, or add a wheel under packages.wheels",
    "PYTHONHOME": "set packages.python",
    "LD_PRELOAD": "the launcher preloads ttnn; set any more in the caller's environment",
    "LD_LIBRARY_PATH": "ship the library in a wheel under packages.wheels",
    "MODEL_WEIGHTS_DIR": "set weights.repo or weights.path",
    "TT_MODEL_WEIGHTS_REVISION": "set weights.revision",
    **ENGINE_VARIABLES,
    **TENSTORRENT_VARIABLES,
}


def owned_variable(name: str) -> str | None:
    if name.startswith("TTBUNDLE_"):
        return _CALLER
    return _VARIABLES.get(name)
