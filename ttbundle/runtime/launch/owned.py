"""What the launcher decides, and so a spec may not set. Each entry says what to do instead."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, split_options
from ttbundle.runtime.targets.tenstorrent.owned import VARIABLES as TENSTORRENT_VARIABLES

_WEIGHTS = "set weights.repo or weights.path"
_STATE = "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes"
_CALLER = "set it in the caller's environment"
_KEY = "set VLLM_API_KEY in the caller's environment, so that the key stays out of the bundle and `ps`"
_PRIVATE = "a bundle never reports usage"
_ONE_SERVER = "a bundle runs one guarded HTTP server; start one per port for more"

_VARIABLES: Mapping[str, str] = {
    **dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"), _STATE),
    **dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), _CALLER),
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), _PRIVATE),
    **dict.fromkeys(("VLLM_USE_RUST_FRONTEND", "VLLM_RUST_FRONTEND_PATH"), _ONE_SERVER),
    **dict.fromkeys(("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "log in on the host: a bundle holds no token"),
    "PATH": "add the program's package under packages.requirements",
    "PYTHONPATH": "set adapter.code, or add a wheel under packages.wheels",
    "PYTHONHOME": "set packages.python",
    "LD_PRELOAD": "the launcher preloads ttnn; set any more in the caller's environment",
    "LD_LIBRARY_PATH": "ship the library in a wheel under packages.wheels",
    "VLLM_PLUGINS": "it would hide the other plugins; every plugin under [packages] loads by itself",
    "VLLM_API_KEY": _KEY,
    "MODEL_WEIGHTS_DIR": _WEIGHTS,
    "TT_MODEL_WEIGHTS_REVISION": "set weights.revision",
    **TENSTORRENT_VARIABLES,
}

REFUSED_ARGUMENTS: Mapping[str, str] = {
    "--model": _WEIGHTS,
    "--model-weights": _WEIGHTS,
    "--revision": "set weights.revision, or TT_MODEL_WEIGHTS_REVISION in the caller's environment",
    "--hf-config-path": "set weights.config_from",
    "--config": "give its settings as arguments, or under [serve]: vLLM would rank the file below the spec",
    "--api-key": _KEY,
    "--ssl-cert-reqs": "check client certificates in a proxy: the launcher must be able to call its server",
    "--hf-token": "log in on the host: the server itself is offline",
    **dict.fromkeys(("--uds", "--grpc", "--headless", "--omni", "--api-server-count"), _ONE_SERVER),
    "--data-parallel-multi-port-external-lb": _ONE_SERVER,
}
"""Refused from the operator too."""

_ARGUMENTS: Mapping[str, str] = {
    **REFUSED_ARGUMENTS,
    "--host": "the operator chooses where to listen, with ./run.sh --host",
    "--allowed-origins": "the operator chooses which web pages may call, with ./run.sh --allowed-origins",
    "--port": "set serve.port",
    ADDITIONAL_CONFIG: "set [target.config]",
}


def owned_variable(name: str) -> str | None:
    if name.startswith("TTBUNDLE_"):
        return _CALLER
    return _VARIABLES.get(name)


def owned_argument(args: Iterable[str], owned: Mapping[str, str] = _ARGUMENTS) -> list[tuple[str, str]]:
    """Each owned flag among `args`, however it is spelled, with its advice."""
    found = []
    for option in split_options(args):
        if not option.flag or option.flag == "--":
            found.append((option.words[0], f"vLLM would take a bare word for the model; {_WEIGHTS}"))
        elif flag := next(filter(option.means, owned), None):
            found.append((flag, owned[flag]))
    return found
