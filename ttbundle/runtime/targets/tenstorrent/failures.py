"""What ttnn, UMD and the plugin log as they die, and what to do about it. The first match counts."""

from collections.abc import Sequence

from ttbundle.runtime.base.errors import Failure, NoDevices

HUGEPAGES_HINT = (
    "Install tenstorrent-tools, which sets up /dev/hugepages-1G, and reboot; or turn the IOMMU on. "
    "A container needs that folder mounted."
)
DRIVER_HINT = (
    "Install a current one from https://github.com/tenstorrent/tt-kmd, then `sudo modprobe tenstorrent`."
)
MODEL_AND_PLUGIN_HINT = "Change the method, or give a plugin that was made for this code with --wheel."
RESET_HINT = "Reset them with `tt-smi -r` once nobody else is using them, and start again."
_PLUGIN_AND_VLLM_HINT = (
    "Set packages.vllm to the version that the plugin was made for, or give another plugin with --wheel."
)
_IN_PLUGIN = r'vllm_tt_plugin/[\w/]+\.py", line \d+.*\n'

KNOWN_FAILURES: Sequence[tuple[str, Failure]] = (
    (
        r"Out of Memory: (Not enough space|Cannot allocate)",
        Failure(
            "the model does not fit in the chips' memory",
            "Lower --max-model-len or --max-num-seqs, or use a larger mesh.",
        ),
    ),
    (
        # ttnn's own text goes on to advise a reset, which would not help.
        r"devices are available in the system mesh|could not fit in the discovered physical topology"
        r"|is larger than number of available devices",
        NoDevices(
            "the chips are not linked as the mesh needs",
            "Check the cables between the cards, or grant linked chips with TT_VISIBLE_DEVICES.",
        ),
    ),
    (
        r"Try resetting the board|waiting for physical cores to finish|Fabric Router Sync: Timeout",
        NoDevices("the chips do not answer; a server that was killed can leave them so", RESET_HINT),
    ),
    (
        r"device timeout.* potential hang detected",
        NoDevices(
            "a chip hung in one of the model's operations",
            f"{RESET_HINT} If it only needs longer, raise TT_METAL_OPERATION_TIMEOUT_SECONDS with --env.",
        ),
    ),
    (
        r"PCI endpoint\(s\), so chip \d+ has none",
        NoDevices("the simulator has fewer chips than the mesh", "Give --simulator the library for `bh_x2`."),
    ),
    (
        r"no huge page mount found|open_hugepage_file failed",
        NoDevices("ttnn could not get its hugepages", HUGEPAGES_HINT),
    ),
    (
        r"sfpi not found at|riscv-tt-elf-g\+\+: (not found|error)|cc1plus: error while loading",
        Failure(
            "SFPI, ttnn's kernel compiler, is missing or does not run",
            "Run ./install.sh, then `ttbundle doctor BUNDLE`.",
        ),
    ),
    (
        r"\w build failed\. Log:",
        Failure(
            "a kernel did not compile",
            "The log has the compiler's message. Does the model's code fit this ttnn?",
        ),
    ),
    (
        r"No TT model architecture is registered",
        Failure(
            "no adapter is registered for these weights",
            "Set adapter.arch to the architecture in the weights' config.json, or set weights.config_from.",
        ),
    ),
    (
        # Matches a traceback whose last frame is the plugin's call of one of the model's methods.
        _IN_PLUGIN + r".*model(?:_class)?\.(\w+)\(.*\n(?:(?!.*File \").*\n)*(Type|Attribute)Error: .*\b\1\b",
        Failure("the model's code and the plugin do not fit", MODEL_AND_PLUGIN_HINT),
    ),
    (
        _IN_PLUGIN + r"(?:(?!.*File \").*\n)*(Import|ModuleNotFound|Attribute)Error: .*'vllm[.']",
        Failure("the plugin does not fit this version of vLLM", _PLUGIN_AND_VLLM_HINT),
    ),
    (
        _IN_PLUGIN + r"(?:(?!.*File \").*\n)*(Type|Attribute)Error",
        Failure("the plugin's own code failed", f"It may not fit this vLLM. {_PLUGIN_AND_VLLM_HINT}"),
    ),
)
