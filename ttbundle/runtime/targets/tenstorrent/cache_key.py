"""The name of a cache: a digest of all that shapes it, and of nothing else."""

from __future__ import annotations

import re
from dataclasses import asdict

from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent.model_code import TT_METAL_MODELS, adapter_package, code_digest
from ttbundle.runtime.targets.tenstorrent.settings import SIZES, Settings

KEY_LENGTH = 16
_DEVICE_ONLY = (
    "enable_model_warmup",
    "fabric_config",
    "fabric_reliability_mode",
    "l1_small_size",
    "sample_on_device_mode",
    "trace_mode",
    "trace_region_size",
    "worker_l1_size",
)
"""[target.config] keys that set the device up. They reach no tensor, and ttnn keys each kernel on them."""


def cache_key(launch: Launch, settings: Settings, *, remember: bool = False) -> str:
    bundle, profile = launch.bundle, settings.profile
    # The plugin hands these to the model as it loads. tt-metal's models are written for one cache at every
    # size, and put a size in a tensor's name where it matters. Another author's may not.
    sizes = () if adapter_package(bundle) == TT_METAL_MODELS else SIZES
    return digest_of(
        {
            "weights": launch.weights_id,
            "drafter": profile.drafter and asdict(profile.drafter) | {"weights": launch.drafter_id},
            "adapter": bundle.plan.adapter and asdict(bundle.plan.adapter),
            "packages": _packages(bundle.lock),
            "code": code_digest(bundle, remember=remember),
            "mesh": [settings.arch, settings.mesh.name, launch.mock_mesh],
            "switches": profile.env,
            "config": {key: value for key, value in profile.config.items() if key not in _DEVICE_ONLY},
            "arguments": settings.shaping,
            "sizes": [profile.serve.get(key) for key in sizes],
        }
    )[:KEY_LENGTH]


def _packages(lock: Lock) -> list[str]:
    """Those asked for by name, as any of them may hold the model's code; not what they brought along."""
    asked = re.findall(r"[\w-]+", re.sub(r"[_.]", "-", " ".join(lock.request.requirements).lower()))
    named = [package for package in lock.packages if package.name in ("ttnn", *asked)]
    return sorted({package.sha256 for package in (*named, *lock.wheels)})
