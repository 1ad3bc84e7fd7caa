"""From a tt-model bundle's variables and arguments to the keys of a spec."""

from __future__ import annotations

from contextlib import suppress

from pydantic import ValidationError

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hub import split_hub
from ttbundle.runtime.base.secrets import has_secret
from ttbundle.runtime.base.tables import Table, at
from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, Option, additional_config, split_options
from ttbundle.runtime.engine.owned import owned_argument
from ttbundle.ship.tt_model.launch import Launch
from ttbundle.ship.tt_model.manifest import Manifest, check_storable
from ttbundle.spec.schema import Drafter, Serve

_DRAFTER_VARIABLES = {
    "QWEN36_DRAFTER": "kind",
    "DFLASH_WEIGHTS": "weights",
    "QWEN36_DFLASH_BLOCK": "block",
    "QWEN36_DFLASH_SERVE_BLOCK": "serve_block",
    "QWEN36_DFLASH_FOLD_SEED": "fold_seed",
}


def to_settings(manifest: Manifest, launch: Launch) -> tuple[Table, list[str]]:
    """Return the tables of a spec but for its packages and code, and what did not fit into them."""
    env, flags, left = dict(launch.env), split_options(launch.args), list(launch.left)
    # Each step takes what it understands out of `env` and `flags`.
    data = {
        "weights": _weights(manifest, env, flags, left),
        "target": _target(manifest, env, flags, left),
        "serve": _serve(flags, left),
        "drafter": _drafter(manifest, env, left),
        "env": env,
    }
    drafter = str(at(data, ("drafter", "weights"))).partition("@")[0]
    left += [
        f"auxiliary weights {each.repo_id}" for each in manifest.auxiliary_weights if each.repo_id != drafter
    ]
    if manifest.entrypoint:
        data["adapter"] = {"arch": manifest.entrypoint.arch_name, "main_class": manifest.entrypoint.cls}
    return data, left


def _take(flags: list[Option], name: str) -> str | None:
    """Remove a flag, and return its last value, as vLLM would use."""
    given = [option for option in flags if option.flag == name and not option.keys]
    flags[:] = [option for option in flags if option not in given]
    return " ".join(given[-1].values) if given else None


def _weights(manifest: Manifest, env: dict[str, str], flags: list[Option], left: list[str]) -> Table:
    repo, revision = (
        (manifest.weights.repo_id, manifest.weights.revision) if manifest.weights else (None, None)
    )
    revision = env.pop("TT_MODEL_WEIGHTS_REVISION", None) or revision
    model, flagged = _take(flags, "--model"), _take(flags, "--revision")
    if model and model != repo:
        try:
            if split_hub(model) != (model, None, ""):
                raise ValueError
            repo, revision = model, None
        except ValueError:
            left.append(
                "the model folder that run.sh serves: check [weights], and set weights.config_from if that "
                "folder takes its config from another model"
            )
    revision = flagged or revision
    if _take(flags, "--tokenizer-revision") not in (None, revision):
        left.append("argument --tokenizer-revision: the tokenizer comes with the weights")
    return {"repo": repo, "revision": revision}


def _target(manifest: Manifest, env: dict[str, str], flags: list[Option], left: list[str]) -> Table:
    config: Table = {}
    given = [option for option in flags if option.means(ADDITIONAL_CONFIG)]
    flags[:] = [option for option in flags if option not in given]
    try:
        whole = additional_config(word for option in given for word in option.words)
        check_storable(whole)
        config = {**whole.pop("tt", {})}
        left += [f"argument {ADDITIONAL_CONFIG}: its key {key}" for key in whole]
    except (BadUsage, ValueError, TypeError, RecursionError):
        left.append(f"argument {ADDITIONAL_CONFIG}: not a JSON object")
    # tt-model records these two, but never passes them to vLLM.
    recorded = {
        "fabric_config": manifest.mesh.fabric,
        "trace_region_size": manifest.resources.trace_region_bytes,
    }
    left += [
        f"the manifest's {key} = {value}, which its launch does not use; add it to [target.config] if needed"
        for key, value in recorded.items()
        if value and key not in config
    ]
    chips = manifest.mesh.devices or manifest.device_count
    return {
        "kind": "tenstorrent",
        "arch": env.pop("ARCH_NAME", None) or manifest.arch,
        "mesh": env.pop("MESH_DEVICE", None) or manifest.mesh.topology or f"(1, {chips})",
        "config": config,
    }


def _serve(flags: list[Option], left: list[str]) -> Table:
    serve: Table = {}
    for key in [key for key in Serve.model_fields if key != "args"]:
        flag = "--" + key.replace("_", "-")
        given = [option for option in flags if option.flag in (flag, f"--no-{flag[2:]}")]
        # A value that the key cannot hold, such as 32k, stays among the arguments.
        with suppress(ValidationError, IndexError):
            values = given[-1].values
            value = values[0] if len(values) == 1 else values or given[-1].flag == flag
            if "$" not in str(value):
                serve |= Serve.model_validate({key: value}, strict=False).written()
                flags[:] = [option for option in flags if option not in given]
    if "tool_call_parser" in serve:
        _take(flags, "--enable-auto-tool-choice")
    args: list[str] = []
    for option in flags:
        name = f"argument {option.flag}" if option.flag else "an argument"
        if not option.flag or any(has_secret(word) or "\0" in word for word in option.words):
            left.append(f"{name}: it holds a secret, or is malformed")
        elif owned := owned_argument(option.words):
            left.append(f"{name}: {owned[0][1]}")
        elif any("$" in word for word in option.words):
            left.append(f"{name}: the shell computes it")
        else:
            args += option.words
    return serve | {"args": args}


def _drafter(manifest: Manifest, env: dict[str, str], left: list[str]) -> Table | bool | None:
    if "DFLASH_WEIGHTS" not in env and env.get("QWEN36_DRAFTER") != "":
        return None
    env.pop("QWEN36_DFLASH_TP", None)
    given = {key: env.pop(name) for name, key in _DRAFTER_VARIABLES.items() if name in env}
    if given.get("kind") == "":
        return False
    for pointer in manifest.auxiliary_weights:
        if pointer.repo_id == given["weights"] and pointer.revision:
            given["weights"] += f"@{pointer.revision}"
    try:
        drafter = Drafter.model_validate(given, strict=False)
    except ValidationError:
        left.append("the drafter's variables: write [drafter], with its weights on the Hub")
        return None
    left += [
        f"variable {name}: not set, so check drafter.{key}, which has ttbundle's default"
        for name, key in _DRAFTER_VARIABLES.items()
        if key not in given and key != "kind"
    ]
    return drafter.model_dump()
