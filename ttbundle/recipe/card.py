"""The bundle's README.md, which is also its model card on the Hub."""

import json
import re

from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, Plan, Profile
from ttbundle.runtime.targets import target_for

_NON_COMMERCIAL = re.compile(r"(^|-)nc(-|$)|non-?commercial|research", re.IGNORECASE)


def licence_notice(plan: Plan) -> str | None:
    """Return a warning if the weights may not be used commercially."""
    licence = plan.weights.license
    if licence and _NON_COMMERCIAL.search(licence):
        return f"The weights of {plan.name} are for non-commercial use only ({licence})."
    return None


def model_card(plan: Plan, lock: Lock) -> str:
    """Return the model card. The spec's patterns restrict its values, so none needs Markdown escaping."""
    weights = plan.weights
    # tt-model finds bundles by these tags, and can pull only those with an adapter.
    tags = ["ttbundle", "vllm", *(["tt-model-cache", "thin"] if plan.adapter else [])]
    tags += target_for(plan.kind).describe(plan.profile(DEFAULT_PROFILE)).tags
    front = {"license": weights.license, "base_model": weights.hub and weights.hub.repo, "tags": tags}
    facts = {
        "Weights": _link(weights.hub) if weights.hub else "in `weights/`",
        "Config from": weights.config_from and _link(weights.config_from),
        "LoRA adapters": ", ".join(f"`{name}`" for name in plan.lora),
        "Licence of the weights": weights.license or "not stated",
        "Python": lock.request.python,
        "vLLM": f"`{vllm.name}=={vllm.version}`" if (vllm := lock.find("vllm")) else "not pinned yet",
    }
    notice = licence_notice(plan)
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value),
        "---",
        "",
        f"# {plan.name}",
        "",
        "This folder serves one model with vLLM's OpenAI API. It was made by ttbundle from `bundle.toml`.",
        "",
        *([f"**{notice}**", ""] if notice else []),
        "```sh",
        "bash run.sh            # install, fetch the weights and serve, on this host's loopback only",
        "bash run.sh --print    # show the launch, and change nothing",
        "```",
        "",
        "The first start needs Linux on x86_64, Python 3.10 or later, and the network. Later ones need",
        "neither Python nor the network. `bundle.lock` lists the packages.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items() if value),
        "",
        "| `--profile` | Hardware | Context | Drafter |",
        "|---|---|---|---|",
        *(_row(plan, profile) for profile in plan.profiles.values()),
    ]
    return "\n".join(lines) + "\n"


def _row(plan: Plan, profile: Profile) -> str:
    hardware = target_for(plan.kind).describe(profile).description
    context = profile.serve.get("max_model_len", "the model's")
    drafter = f"{_link(profile.drafter.weights)}; greedy only" if profile.drafter else "none"
    return f"| `{profile.name}` | {hardware} | {context} | {drafter} |"


def _link(ref: HubRef) -> str:
    return f"[`{ref.repo}`](https://huggingface.co/{ref.repo}/tree/{ref.revision})"
