"""The command line and the variables with which vLLM is started."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import BOOT_SECONDS, ENGINE_MODULES, GUARD, PLAIN, SHUTDOWN_SECONDS
from ttbundle.runtime.engine.arguments import (
    ADDITIONAL_CONFIG,
    additional_config,
    convert,
    last_value,
    split_options,
    within,
    without_flags,
)
from ttbundle.runtime.engine.exposure import KEY, Exposure

_SERVER = "ttbundle.runtime.server"
_DRAIN_SECONDS = 10


def server_command(bundle: Bundle, model_dir: Path, args: Sequence[str], exposure: Exposure) -> list[str]:
    """Return the command that serves `model_dir`. `args` are the target's, the spec's and the operator's."""
    defaults = {
        "--served-model-name": bundle.plan.name,
        "--disable-access-log-for-endpoints": "/health",
    }
    fixed = {
        # At its default of 0, vLLM kills the engine before it can close the chips.
        # The operator's own --shutdown-timeout is the drain time, which the launcher enforces itself.
        "--shutdown-timeout": str(SHUTDOWN_SECONDS),
        "--host": exposure.host,
        "--port": str(exposure.port),
        "--allowed-origins": json.dumps(exposure.origins),
    }
    if config := additional_config(args):
        fixed[ADDITIONAL_CONFIG] = json.dumps(config)
    options = split_options(args)
    unset = {flag: value for flag, value in defaults.items() if not any(o.means(flag) for o in options)}
    return [
        *(str(bundle.python), "-m", _SERVER, str(model_dir)),
        *(word for pair in (unset | fixed).items() for word in pair),
        *without_flags(args, *fixed, ADDITIONAL_CONFIG),
        # The last middleware is the outermost.
        *("--middleware", "ttbundle.runtime.engine.guard.Guard"),
    ]


def privacy_args(exposure: Exposure, *, no_auth: bool) -> list[str]:
    """Turn prefix caching off if there is no key and no --no-auth: it lets local users probe others' prompts.

    A later argument can turn it on again.
    """
    return [] if exposure.key or no_auth else ["--no-enable-prefix-caching"]


def context_args(args: Sequence[str]) -> list[str]:
    """Return the arguments that have vLLM fit the context to its KV cache, unless `args` set the context."""
    return ["--max-model-len", "auto"] if last_value(args, "--max-model-len") is None else []


def lora_args(folders: Mapping[str, Path], rank: int | None) -> list[str]:
    """Return the arguments that serve each LoRA adapter under its name, all in one batch."""
    if not folders:
        return []
    # vLLM's other form, name=path, cannot have a comma in the path.
    modules = (json.dumps({"name": name, "path": str(folder)}) for name, folder in folders.items())
    sizes = ["--max-loras", str(len(folders)), *(["--max-lora-rank", str(rank)] if rank else [])]
    return ["--enable-lora", "--lora-modules", *modules, *sizes]


def arguments_in(command: Sequence[str]) -> Sequence[str]:
    """Return the part of a `server_command` that vLLM parses."""
    return command[command.index(_SERVER) + 1 :]


def model_id(bundle: Bundle, args: Sequence[str]) -> str:
    """Return the name by which clients ask for the model."""
    names = [option.values for option in split_options(args) if option.means("--served-model-name")]
    return names[-1][0] if names and names[-1] else bundle.plan.name


def default_variables(home: Path) -> dict[str, str]:
    """Return defaults for vLLM's privacy and timeouts. A spec may change those not in owned.py."""
    return {
        # vLLM runs any model.py in this folder, so name one that does not exist.
        "SAGEMAKER_MODEL_PATH": str(home / "no-sagemaker"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Python then logs where a fatal signal struck.
        "PYTHONFAULTHANDLER": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(BOOT_SECONDS),
    }


def server_variables(
    exposure: Exposure, rules: Mapping[str, object], engine_modules: Sequence[str], *, plain: bool
) -> dict[str, str]:
    """Return the variables that carry the launcher's decisions into vLLM. `rules` are for the guard."""
    variables = {
        KEY: exposure.key,
        GUARD: json.dumps({"origins": exposure.origins, **rules}),
        ENGINE_MODULES: "" if plain else ",".join(engine_modules),
        PLAIN: "1" if plain else "",
    }
    return {name: value for name, value in variables.items() if value}


def stop_seconds(vllm_args: Sequence[str]) -> int:
    """Return how long a stop may take before SIGKILL: the time to drain requests, plus vLLM's shutdown."""
    given = last_value(vllm_args, "--shutdown-timeout") or str(_DRAIN_SECONDS)
    return int(convert("--shutdown-timeout", given, within(0, 10**9), "a whole number")) + SHUTDOWN_SECONDS
