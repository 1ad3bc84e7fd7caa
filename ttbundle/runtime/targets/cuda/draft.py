"""A new spec's settings, from the model's size and the host's GPUs."""

from ttbundle.runtime.base.console import size
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.cuda import gpus
from ttbundle.runtime.targets.cuda.host import Host
from ttbundle.runtime.targets.cuda.settings import MOST_GPUS
from ttbundle.runtime.targets.cuda.wheels import STOCK
from ttbundle.runtime.targets.drafting import Draft, DraftOptions, Model, Unsuitable, memory_of, model_size

_FOR_WEIGHTS = 0.8
"""The part of a GPU's memory that the weights may take. The rest is for the KV cache and CUDA's graphs."""


def draft(model: Model, options: DraftOptions) -> Draft:
    """Choose the fewest GPUs that the weights fit on. The context is left for vLLM to fit at each start."""
    try:
        return _on_this_host(model, Host(options.environ))
    except NoDevices as failure:
        if options.named and not options.to_serve:
            return Draft({}, "It runs on one NVIDIA GPU. Raise target.gpus if the model needs more.")
        raise Unsuitable(
            failure.message, failure.hint, failure.exit_code if options.named else None
        ) from None


def _on_this_host(model: Model, host: Host) -> Draft:
    offered = gpus.candidates(host, STOCK, 1)
    needed, heads = memory_of(model), model_size(model.config(), "num_attention_heads", "n_head")
    # vLLM gives each GPU the same number of attention heads.
    for count in (1 << power for power in range(MOST_GPUS.bit_length()) if heads % (1 << power) == 0):
        chosen = gpus.choose(host, offered, count)
        if chosen and needed <= _FOR_WEIGHTS * sum(gpu.total_bytes for gpu in chosen):
            tables = {"target": {"gpus": count}} if count > 1 else {}
            return Draft(tables, f"It runs on {count} of this host's GPUs ({chosen[0].name}).")
    raise NoDevices(
        f"the {size(needed)} of {model.name} do not fit on this host's NVIDIA GPUs",
        "Choose a smaller or quantised model, or another host.",
    )
