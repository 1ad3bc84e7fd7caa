"""The files that Tenstorrent's own tools read: tt-model's manifest, and the vLLM plugin's metadata."""

from dataclasses import replace

from ttbundle import __version__
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.records import json_bytes
from ttbundle.runtime.bundle import ADAPTERS, LOCK, METADATA, WHEELS
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, Plan
from ttbundle.runtime.engine.arguments import profile_args
from ttbundle.runtime.targets import target_for

MANIFEST = "tt_kernel_manifest.json"
SCHEMA = "6"
RESOURCES = ("max_model_len", "max_num_seqs", "block_size")
CAPABILITIES = {"tool_parser": "tool_call_parser", "reasoning_parser": "reasoning_parser"}
"""RESOURCES and CAPABILITIES are the manifest's keys that correspond to keys under [serve]."""


def tt_model_files(plan: Plan, lock: Lock) -> dict[str, bytes]:
    """Return both files, for a bundle with an adapter. The manifest describes the default profile."""
    profile = plan.profile(DEFAULT_PROFILE)
    if not plan.adapter:
        return {}
    chips = target_for(plan.kind).describe(profile).devices
    ttnn, vllm = lock.find("ttnn"), lock.find("vllm")
    named = (*RESOURCES, *CAPABILITIES.values())
    rest = replace(profile, serve={key: value for key, value in profile.serve.items() if key not in named})
    wheels = sorted(f"{WHEELS}/{package.file}" for package in lock.packages if package.origin == "local")
    manifest = {
        "schema_version": SCHEMA,
        "name": plan.name,
        "tt_metal_version": ttnn.version if ttnn else "unknown",
        "arch": profile.arch,
        "device_count": chips,
        # tt-model requires created_at but never reads it. A fixed date keeps builds reproducible.
        "producer": {"tt_kernel_version": f"ttbundle {__version__}", "created_at": "1970-01-01T00:00:00Z"},
        "weights": plan.weights.hub and _pointer(plan.weights.hub),
        "auxiliary_weights": [_pointer(profile.drafter.weights)] if profile.drafter else [],
        "mesh": {"devices": chips, "topology": profile.mesh, "fabric": profile.config.get("fabric_config")},
        "entrypoint": {"cls": plan.adapter.main_class, "arch_name": plan.adapter.arch},
        "resources": {
            **{key: profile.serve.get(key) for key in RESOURCES},
            "extra_args": list(profile_args(rest)),
            "tt_additional_config": profile.config,
        },
        "capabilities": {theirs: profile.serve.get(ours) for theirs, ours in CAPABILITIES.items()},
        "env": profile.env,
        "deps": {
            "kind": "vllm",
            "python": lock.request.python,
            "requirements": LOCK,
            "wheels": wheels,
            "wheels_dir": WHEELS if wheels else None,
            "vllm": {"version": vllm.version if vllm else "unknown", "target_device": "empty"},
        },
    }
    metadata = {"arch": plan.adapter.arch, "main_class": plan.adapter.main_class}
    return {MANIFEST: json_bytes(manifest), f"{ADAPTERS}/{plan.name}/{METADATA}": json_bytes(metadata)}


def _pointer(ref: HubRef) -> dict[str, str]:
    return {"repo_id": ref.repo, "revision": ref.revision}
