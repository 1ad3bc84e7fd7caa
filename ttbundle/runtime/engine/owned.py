"""vLLM's arguments and variables that the launcher decides. Each entry says what to do instead."""

from collections.abc import Collection, Iterable, Mapping

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, split_options
from ttbundle.runtime.engine.exposure import KEY

_WEIGHTS = "set weights.repo or weights.path"
_KEY = f"set {KEY} in the caller's environment, so that the key stays out of the bundle and `ps`"
_ONE_SERVER = "a bundle runs one guarded HTTP server; start one per port for more"

VARIABLES: Mapping[str, str] = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "a bundle never reports usage"),
    **dict.fromkeys(("VLLM_USE_RUST_FRONTEND", "VLLM_RUST_FRONTEND_PATH"), _ONE_SERVER),
    "VLLM_PLUGINS": "it would hide the other plugins; every plugin under [packages] loads by itself",
    KEY: _KEY,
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
"""Neither a spec nor the operator may give these."""

_ARGUMENTS: Mapping[str, str] = {
    **REFUSED_ARGUMENTS,
    "--host": "the operator chooses where to listen, with ./run.sh --host",
    "--allowed-origins": "the operator chooses which web pages may call, with ./run.sh --allowed-origins",
    "--port": "set serve.port",
    ADDITIONAL_CONFIG: "set [target.config]",
}


def owned_argument(args: Iterable[str], owned: Mapping[str, str] = _ARGUMENTS) -> list[tuple[str, str]]:
    """Return each owned flag among `args`, however it is spelled, with its advice."""
    found = []
    for option in split_options(args):
        if not option.flag or option.flag == "--":
            found.append((option.words[0], f"vLLM would take a bare word for the model; {_WEIGHTS}"))
        elif flag := next(filter(option.means, owned), None):
            found.append((flag, owned[flag]))
    return found


def operator_args(args: Iterable[str], model_names: Collection[str]) -> list[str]:
    """Check the operator's vLLM arguments, and drop a `--model` that only names the bundle's own model."""
    kept = [
        word
        for option in split_options(args)
        if not (option.flag == "--model" and option.value() in model_names)
        for word in option.words
    ]
    if refused := owned_argument(kept, REFUSED_ARGUMENTS):
        flag, advice = refused[0]
        raise BadUsage(f"run.sh does not take {flag}", f"Instead: {advice}.")
    return kept
