"""Settings that cannot work together. Each would otherwise fail, or go wrong unseen, far into a boot."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.plan import Drafter, Profile
from ttbundle.runtime.targets.tenstorrent.mesh import ARCHES, Mesh, parse_mesh

Problem = tuple[str, str]
"""The spec's key, and what is wrong with it."""

DEVICE_SAMPLING = "sample_on_device_mode"
_TOKEN_BUDGET = "QWEN36_MAX_TOKENS_ALL_USERS"
_TILE_ROWS = 32
"""The drafts of all sequences are verified together, in one tile."""


def problems(profile: Profile) -> list[Problem]:
    if profile.mesh is None:
        return [("target.mesh", 'is missing; name the mesh that the model runs on, such as "P150x2"')]
    try:
        mesh = parse_mesh(profile.mesh)
    except BadUsage as error:
        return [("target.mesh", f"{error.message}. {error.hint}")]
    found = [*_arch(profile.arch, mesh), *_context(profile)]
    if profile.drafter:
        found += _drafter(profile, profile.drafter, mesh)
    return found


def _arch(arch: str | None, mesh: Mesh) -> Iterator[Problem]:
    if (arch or mesh.arch) not in ARCHES:
        yield "target.arch", f"must be {' or '.join(ARCHES)} for the mesh {mesh.name}"
    elif arch and mesh.arch and arch != mesh.arch:
        yield "target.mesh", f"{mesh.name} is a {mesh.arch} mesh, but target.arch is {arch}"


def _context(profile: Profile) -> Iterator[Problem]:
    budget, length = profile.env.get(_TOKEN_BUDGET), profile.serve.get("max_model_len")
    if budget is None:
        return
    if not re.fullmatch(r"[0-9]{1,18}", budget.strip()):
        yield f"env.{_TOKEN_BUDGET}", f"must be a number of tokens, not {budget!r}"
    elif isinstance(length, int) and length > int(budget):
        yield (
            "serve.max_model_len",
            f"{length} does not fit {_TOKEN_BUDGET} = {budget}; lower it, or raise that",
        )


def _drafter(profile: Profile, drafter: Drafter, mesh: Mesh) -> Iterator[Problem]:
    otherwise = "or use a profile with drafter = false"
    if mesh.chips not in (2, 4):
        yield (
            "target.mesh",
            f"the drafter needs 2 or 4 chips and {mesh.name} has {mesh.chips}; change it, {otherwise}",
        )
    most = _TILE_ROWS // max(drafter.block, 1)
    reason = f"max_num_seqs x drafter.block ({drafter.block}) may not exceed {_TILE_ROWS}"
    if mesh.chips == 2 and most > 4:
        most, reason = 4, "two chips hold no more"
    sequences = profile.serve.get("max_num_seqs")
    if not isinstance(sequences, int) or sequences > most:
        yield (
            "serve.max_num_seqs",
            f"must be at most {most} with the drafter on, as {reason}; set that, {otherwise}",
        )
    if not profile.config.get(DEVICE_SAMPLING):
        yield (
            f"target.config.{DEVICE_SAMPLING}",
            f'the drafter needs it; set it to "decode_only", {otherwise}',
        )
