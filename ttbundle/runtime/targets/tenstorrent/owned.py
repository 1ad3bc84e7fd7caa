"""The variables that this target sets, each with what to do instead of setting it in a spec."""

from __future__ import annotations

from collections.abc import Mapping

_CHIPS = "grant chips at start-up, with TT_VISIBLE_DEVICES in the caller's environment"
_TTNN = "the launcher finds ttnn in the bundle; supply another under packages.wheels"
_CACHE = "set TT_CACHE_PATH in the caller's environment to move the caches"
_STATE = "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes"

VARIABLES: Mapping[str, str] = {
    "ARCH_NAME": "set target.arch",
    "MESH_DEVICE": "set target.mesh",
    "TT_VISIBLE_DEVICES": _CHIPS,
    "TT_METAL_VISIBLE_DEVICES": _CHIPS,
    "TT_METAL_HOME": _TTNN,
    "TT_METAL_RUNTIME_ROOT": _TTNN,
    "TT_METAL_MOCK_CLUSTER_DESC_PATH": "start with --mock-mesh",
    "TT_CACHE_PATH": _CACHE,
    "TT_CACHE_HOME": _CACHE,
    "TT_METAL_CACHE": _CACHE,
    "TT_METAL_LOGS_PATH": _STATE,
    "EXTRA_MODELS_DIR": "set adapter.code",
    "TT_VLLM_BUILTIN_MODELS": "set [adapter], or leave it out to use the plugin's own models",
    "HF_MODEL": "set weights.repo or weights.path",
    "QWEN36_DRAFTER": "set drafter.kind, or drafter = false",
    "DFLASH_WEIGHTS": "set drafter.weights",
    "QWEN36_DFLASH_TP": "set [drafter], which turns it on",
    "QWEN36_DFLASH_BLOCK": "set drafter.block",
    "QWEN36_DFLASH_SERVE_BLOCK": "set drafter.serve_block",
    "QWEN36_DFLASH_FOLD_SEED": "set drafter.fold_seed",
}
