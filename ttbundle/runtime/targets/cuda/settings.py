"""What a spec and the operator may set for a GPU, and what a dead server's log means."""

from collections.abc import Iterable

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.engine import VLLM_CACHE
from ttbundle.runtime.engine.arguments import split_options

GRANT = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
MOST_GPUS = 16
CACHE_VARIABLES = {
    "VLLM_CACHE_ROOT": VLLM_CACHE,
    "CUDA_CACHE_PATH": f"{VLLM_CACHE}/driver",
    "CUTE_DSL_CACHE_DIR": f"{VLLM_CACHE}/cute",
    "FLASHINFER_WORKSPACE_BASE": f"{VLLM_CACHE}/flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": f"{VLLM_CACHE}/flash-attention",
    "HUMMING_CACHE_DIR": f"{VLLM_CACHE}/humming",
    "QUACK_CACHE_DIR": f"{VLLM_CACHE}/quack",
    "TILELANG_CACHE_DIR": f"{VLLM_CACHE}/tilelang",
    "TORCH_EXTENSIONS_DIR": f"{VLLM_CACHE}/extensions",
    "TVM_FFI_CACHE_DIR": f"{VLLM_CACHE}/tvm-ffi",
}
"""Each compiler's cache folder, under the state. Triton's and torch.compile's are set for every target."""
OWNED_VARIABLES = {
    **dict.fromkeys((GRANT, ORDER), f"grant GPUs at start-up, with {GRANT} in the caller's environment"),
    **dict.fromkeys(CACHE_VARIABLES, "set TTBUNDLE_STATE_DIR in the caller's environment to move the caches"),
}
_DEVICE_FLAGS = (
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size", "--device-ids"),
    *("--prefill-context-parallel-size", "-tp", "-pp", "-dp", "-pcp"),
)

START_HINT = (
    "If /dev/nvidia-uvm is missing, run `sudo nvidia-modprobe -u -c 0`. With NVLink switches, start "
    "nvidia-fabricmanager. Otherwise see `dmesg` for Xid errors, and reboot."
)
KNOWN_FAILURES = (
    (
        r"Free memory on device .* is less than",
        Failure(
            "the GPU has less free memory than vLLM asks for",
            "Stop what else uses it, or lower --gpu-memory-utilization.",
        ),
    ),
    (
        r"CUDA out of memory|KV cache is needed|No available memory for the cache blocks",
        Failure(
            "the model and its context do not fit in the GPU's memory",
            "Lower --max-model-len or --max-num-seqs, or raise target.gpus.",
        ),
    ),
    (
        r"no kernel image is available|unsupported toolchain",
        Failure(
            "a wheel has no code that this GPU and driver can run",
            "Update the driver, or choose another build with packages.vllm.",
        ),
    ),
    (
        r"CUDA unknown error|system not yet initialized|CUDA driver initialization failed",
        Failure("CUDA does not start", START_HINT),
    ),
)


def gpu_count(profile: Profile) -> int:
    """Return a profile's `target.gpus`."""
    return int(profile.hardware.get("gpus", 1))


def device_flags_in(args: Iterable[str]) -> list[str]:
    """Return the flags in `args` that would make vLLM use other GPUs than the ones that a start locks."""
    return [flag for option in split_options(args) for flag in _DEVICE_FLAGS if option.means(flag)]
