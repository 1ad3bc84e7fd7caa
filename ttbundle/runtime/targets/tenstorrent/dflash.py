"""DFlash, the drafter of tt-metal's qwen36 model: that model's rules and switches."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.targets.interface import Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent.mesh import Mesh

SWITCH, WEIGHTS = "QWEN36_DRAFTER", "DFLASH_WEIGHTS"
VARIABLE_KEYS = {
    SWITCH: "drafter.kind",
    WEIGHTS: "drafter.weights",
    "QWEN36_DFLASH_TP": "drafter",
    "QWEN36_DFLASH_BLOCK": "drafter.block",
    "QWEN36_DFLASH_SERVE_BLOCK": "drafter.serve_block",
    "QWEN36_DFLASH_FOLD_SEED": "drafter.fold_seed",
}
"""The model's variables, each with the key of the spec that sets it."""
_DEVICE_SAMPLING = "sample_on_device_mode"
_TOKEN_BUDGET = "QWEN36_MAX_TOKENS_ALL_USERS"
_TILE_ROWS = 32
"""The drafts of all sequences are verified together, in one tile."""


def problems(profile: Profile, mesh: Mesh) -> Iterator[tuple[str, str]]:
    """Yield each key whose value the model or its drafter cannot work with, and what is wrong."""
    budget, length = profile.env.get(_TOKEN_BUDGET), profile.serve.get("max_model_len")
    if budget is not None and not re.fullmatch(r"[0-9]{1,18}", budget.strip()):
        yield f"env.{_TOKEN_BUDGET}", f"must be a number of tokens, not {budget!r}"
    elif budget and isinstance(length, int) and length > int(budget):
        yield (
            "serve.max_model_len",
            f"{length} does not fit {_TOKEN_BUDGET} = {budget}; lower it, or raise that",
        )
    if not (drafter := profile.drafter):
        return
    otherwise = "or use a profile with drafter = false"
    if mesh.chips not in (2, 4):
        yield (
            "target.mesh",
            f"the drafter needs 2 or 4 chips and {mesh.name} has {mesh.chips}; change it, {otherwise}",
        )
    most = _TILE_ROWS // max(drafter.block, 1)
    reason = f"max_num_seqs x drafter.block ({drafter.block}) may not exceed {_TILE_ROWS}"
    if mesh.chips == 2 and most > 4:
        most, reason = 4, "no more fit on two chips"
    sequences = profile.serve.get("max_num_seqs")
    if not isinstance(sequences, int) or sequences > most:
        yield (
            "serve.max_num_seqs",
            f"must be at most {most} with the drafter on, as {reason}; set that, {otherwise}",
        )
    if not profile.config.get(_DEVICE_SAMPLING):
        yield (
            f"target.config.{_DEVICE_SAMPLING}",
            f'the drafter needs it; set it to "decode_only", {otherwise}',
        )


def _must_be_turned_off(launch: Launch) -> bool:
    """Whether the profile has no drafter but the model does. The model's drafter is on by default."""
    adapter = launch.bundle.plan.adapter
    has_drafter = launch.profile.drafter_off or (adapter and "dflash" in adapter.main_class.lower())
    return bool(has_drafter) and not launch.profile.drafter


def plugin_config(launch: Launch, mesh: Mesh) -> Mapping[str, Any]:
    """Return [target.config], less on-device sampling where that fails: on two chips with the drafter off."""
    config = dict(launch.profile.config)
    if _must_be_turned_off(launch) and mesh.chips == 2:
        config.pop(_DEVICE_SAMPLING, None)
    return config


def plan(launch: Launch, alias: Path) -> TargetPlan:
    """Return the variables that turn the drafter on or off, and the links to its weights."""
    drafter, weights = launch.profile.drafter, launch.weights.drafter_dir
    if not (drafter and weights):
        return TargetPlan(env={SWITCH: ""} if _must_be_turned_off(launch) else {})
    # The model keys the drafter's tensors on its resolved path, so symlink the files and not the folder.
    folder = alias / "drafter"
    names = sorted(path.name for path in weights.glob("[!.]*")) or ["config.json", "model.safetensors"]
    values = (drafter.kind, folder, 1, drafter.block, drafter.serve_block, int(drafter.fold_seed))
    return TargetPlan(
        env=dict(zip(VARIABLE_KEYS, map(str, values), strict=True)),
        links={folder / name: weights / name for name in names},
        pending=[] if launch.bundle.installed else [WEIGHTS],
    )
