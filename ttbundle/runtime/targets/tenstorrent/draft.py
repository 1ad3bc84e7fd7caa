"""Drafting a spec for Tenstorrent chips: from the model's row in their catalog, or for one's own code."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import chain
from typing import Any

from ttbundle.runtime.base.console import counted, say
from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.targets.drafting import (
    Draft,
    DraftOptions,
    Model,
    SupportedModel,
    Unsuitable,
    context_of,
    memory_of,
    model_size,
)
from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.mesh import parse_mesh
from ttbundle.runtime.targets.tenstorrent.supported import MACHINES, Row, fits, host_chips, supported_rows

_COUNTS = ("block_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "seed")
_PARSERS = ("tool_call_parser", "reasoning_parser")
_NOT_ARGUMENTS = ("model", "additional_config", "enable_auto_tool_choice", *_COUNTS, *_PARSERS)
"""A row's arguments that stay out of serve.args, since a key of the spec sets or implies them."""
_NOT_VARIABLES = ("MESH_DEVICE", "ARCH_NAME", "HF_MODEL")
_THEIR_CHECKOUT = "../../tt-metal/"
"""The prefix of paths in a row. It is stripped, so that the launcher looks under ttnn's runtime root."""
_CLASS_SWITCHES = {"llama3_70b_galaxy": "TT_LLAMA_TEXT_VER", "qwen3_32b_galaxy": "TT_QWEN3_TEXT_VER"}
"""The variable by which the plugin chooses each implementation that is not its default."""
_OWN_CLASSES = {
    "arcee-ai/AFM-4.5B": ("ArceeForCausalLM", "models.tt_transformers.tt.generator_vllm:TTArceeForCausalLM")
}
"""The adapters of models that the plugin does not know, as Tenstorrent's own server registers them."""
_ODD_SIZES = ("openai/gpt-oss-120b", "google/diffusiongemma-26B-A4B-it")
"""Models that skip the size check, since their weights are not two bytes for each of the row's parameters."""
_N150_CONTEXT = 32768
"""tt-metal's code refuses more for Llama-3.1-8B on an N150, though its older row asks for more."""
_OWN_CODE_CONTEXT = 32768
_OWN_CODE = """
# The plugin and the model's code are on no index. Name their sources here, by --wheel, or in config.toml.
# [packages.wheels]
# vllm-tt-plugin = "./wheels"
# tt-metal-models = "./wheels"

# Leave this out if the plugin already knows the model.
# [adapter]
# arch = {arch}
# main_class = "my_module:MyModel"
# code = "./adapter"
"""


def list_supported(environ: Mapping[str, str]) -> list[SupportedModel]:
    """Return every row of the catalog, by machine."""
    counts = host_chips(environ)
    return [
        SupportedModel(
            mesh=row.machine.name,
            model=row.repo,
            status=row.status,
            checked_on=row.data["tt_metal_commit"],
            fits_host=fits(row.machine, counts) and not row.broken,
            note=row.broken or (row.fallback and f"by the {row.fallback} row"),
        )
        for row in supported_rows(environ)
    ]


def draft(model: Model, options: DraftOptions) -> Draft:
    """Draft from the model's row for the chosen mesh, or else for the largest that this host has."""
    mesh = _mesh_name(options.keys["mesh"]) if "mesh" in options.keys else None
    counts = {} if mesh else host_chips(options.environ)
    if not mesh and not counts:
        hint = "See `ttbundle doctor`, or draft for another host with --mesh, such as --mesh N300."
        if not Host.of(options.environ).has_card():
            raise Unsuitable("this host has no Tenstorrent card", hint)
        problem = "this host has Tenstorrent cards but no device to open"
        if options.to_serve and _rows_of(model, list(supported_rows(options.environ))):
            raise _not_here(problem, hint, options)
        raise Unsuitable(problem, hint)
    catalog = list(supported_rows(options.environ))
    rows = _rows_of(model, catalog)
    usable = [row for row in rows if (row.machine.name == mesh if mesh else fits(row.machine, counts))]
    where = f"the mesh {mesh}" if mesh else f"this host's {_chips_in_words(counts)}"
    # These specs set fixed_mesh, so a start would refuse a row whose shape differs from MESH_DEVICE.
    if (exported := options.environ.get("MESH_DEVICE")) and (options.to_serve or not mesh):
        shape = parse_mesh(exported).shape
        usable = [row for row in usable if parse_mesh(row.data["env_vars"]["MESH_DEVICE"]).shape == shape]
        where += f" with MESH_DEVICE={exported} in your environment"
    if row := next((row for row in usable if not row.broken), None):
        return _from_row(row, model, "as --mesh asks" if mesh else f"the largest mesh for it among {where}")
    if not rows:
        if mesh and not options.to_serve:
            return _for_own_code(model, mesh)
        raise _not_supported(model, catalog)
    problem = f"Tenstorrent has no settings for {rows[0].repo} on {where}"
    if usable:
        problem = f"Tenstorrent marks {rows[0].repo} broken on {usable[0].machine.name}: {usable[0].broken}"
    working = ", ".join(row.machine.name for row in reversed(rows) if not row.broken)
    raise _not_here(problem, f"It is supported on {working}. See also `ttbundle list --supported`.", options)


def _not_here(problem: str, hint: str, options: DraftOptions) -> BadUsage:
    """Return the error for a supported model that cannot run here. `serve` must not fall back to the CPU."""
    if options.to_serve and not options.named:
        return BadUsage(
            problem, f"{hint}\nTo serve it without the cards, give --target cuda or --target cpu."
        )
    return Unsuitable(problem, hint)


def _mesh_name(text: str) -> str:
    word = text.strip().lower()
    if named := next((m.name for m in MACHINES if word in (m.name.lower(), m.device.lower())), None):
        return named
    mesh = parse_mesh(text)
    if not mesh.arch:
        raise BadUsage(f"{mesh.name} names no architecture", "Give a mesh by name, such as P150x2.")
    return mesh.name


def _chips_in_words(counts: Mapping[str, int]) -> str:
    return " and ".join(counted(count, f"{card} chip") for card, count in counts.items())


def _rows_of(model: Model, catalog: Sequence[Row]) -> list[Row]:
    """Return the rows of the model itself, or else of the nearest model that it is a fine-tune of."""
    for name in chain([model.name], model.bases()):
        # A folder has no org in its name, and Meta's repos were once named Meta-Llama.
        wanted = name.lower().replace("meta-llama-", "llama-")
        if rows := [row for row in catalog if wanted in (row.repo.lower(), row.data["model_name"].lower())]:
            if (name == model.name and "/" in name) or _is_like(model, rows[0]):
                return rows
            say(f"{model.name} is not treated as {rows[0].repo}, as its config.json or its size differs.")
    return []


def _is_like(model: Model, row: Row) -> bool:
    """Tell whether a model matches a row. The row gives the family and size with no login or network."""
    with suppress(Failure):  # A config that cannot be read counts as a match.
        family = re.sub(r"[^a-z].*", "", str(model.config().get("model_type", "")))
        billions, expected = memory_of(model) / 2e9, row.data["param_count"]
        comparable = billions and expected and row.repo not in _ODD_SIZES
        if family not in row.repo.lower() or (comparable and not 0.8 < billions / expected < 1.6):
            return False
        return model.resembles(row.repo)
    return True


def _not_supported(model: Model, catalog: Sequence[Row]) -> Unsuitable:
    repos = sorted({row.repo for row in catalog if not row.broken})
    close = ", ".join(get_close_matches(model.name, repos, cutoff=0.5))
    return Unsuitable(
        f"{model.name} is not one of Tenstorrent's supported models, nor a fine-tune of one",
        f"{f'The nearest are {close}. ' if close else ''}`ttbundle list --supported` shows them all.\n"
        "To bring the model's code yourself, start with `ttbundle init MODEL --mesh MESH`.",
    )


def _from_row(row: Row, model: Model, why: str) -> Draft:
    data, name = row.data, row.data["model_name"]
    variables, implementation = data["env_vars"], data["impl"]["impl_id"]
    env = {
        key: str(value).removeprefix(_THEIR_CHECKOUT)
        for key, value in variables.items()
        if key not in _NOT_VARIABLES
    }
    if implementation in _CLASS_SWITCHES:
        env[_CLASS_SWITCHES[implementation]] = implementation
    if env.get("DISABLE_METAL_OP_TIMEOUT") == "1":  # Only Tenstorrent's own launcher reads it.
        env["TT_METAL_OPERATION_TIMEOUT_SECONDS"] = "0"
    target = {"arch": variables["ARCH_NAME"], "mesh": variables["MESH_DEVICE"], "fixed_mesh": True}
    target |= {"config": data["override_tt_config"]} if data["override_tt_config"] else {}
    if "EXTRA_MODELS_DIR" in env:
        target["extra_models"] = env.pop("EXTRA_MODELS_DIR")
    tables: dict[str, Any] = {
        "weights": {"model_name": name},
        "target": target,
        "serve": _serve(row),
        "env": env,
    }
    if row.repo in _OWN_CLASSES:
        tables["adapter"] = dict(zip(("arch", "main_class"), _OWN_CLASSES[row.repo], strict=True))

    machine = f"{row.fallback}, which stands in for it" if row.fallback else row.machine.name
    about = [
        f"It runs on Tenstorrent's {row.machine.name}, {why}.",
        f"The settings are Tenstorrent's for {row.repo} on {machine}.",
        f"Their status is {row.status}. They were checked on tt-metal {data['tt_metal_commit']}, "
        "and ttbundle has not tried them on a card.",
    ]
    if needs := data["system_requirements"]:
        firmware, driver = (needs[part]["specifier"] for part in ("firmware", "kmd"))
        about.append(f"They ask for firmware {firmware} and driver {driver}; `ttbundle doctor` shows yours.")
    limits = {}
    if name.startswith("Llama-3.1-8B") and row.machine.name == "N150":
        limits["later code takes on an N150"] = _N150_CONTEXT
    if model.name.lower() not in (row.repo.lower(), name.lower()):
        about.insert(1, f"{model.name} is taken for a fine-tune of {row.repo}.")
        # vLLM would refuse a longer context, but only after the download. A gated config cannot be read.
        if "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in env:
            with suppress(Failure):
                limits["its config.json allows"] = model_size(model.config(), "max_position_embeddings")
    for whose_limit, limit in limits.items():
        if 0 < limit < tables["serve"]["max_model_len"]:
            tables["serve"]["max_model_len"] = limit
            about.append(f"The context is cut to {limit} tokens, the most that {whose_limit}.")
    return Draft(tables, "\n".join(about))


def _serve(row: Row) -> dict[str, Any]:
    """Return a row's vLLM arguments and parsers, as a spec's [serve]."""
    given = {
        key.replace("-", "_"): value for key, value in row.data["device_model_spec"]["vllm_args"].items()
    }
    serve: dict[str, Any] = {key: int(given[key]) for key in _COUNTS}
    serve |= {key: parser for key in _PARSERS if (parser := given.get(key) or row.support[key])}
    serve["args"] = []
    for key, value in given.items():
        if key not in _NOT_ARGUMENTS:
            serve["args"] += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return serve


def _for_own_code(model: Model, mesh_name: str) -> Draft:
    mesh, config = parse_mesh(mesh_name), model.config()
    names = config.get("architectures")
    # vLLM's defaults for max_num_seqs and block_size fail on the plugin.
    serve = {
        "max_num_seqs": 32,
        "block_size": 64,
        "max_model_len": min(context_of(config), _OWN_CODE_CONTEXT),
    }
    return Draft(
        {"target": {"arch": mesh.arch, "mesh": mesh.name}, "serve": serve},
        f"It runs on Tenstorrent's {mesh.name}, as --mesh asks.\n"
        f"{model.name} is not one of their supported models, so name its code at the end of the spec.",
        _OWN_CODE.format(arch=json.dumps(str(names[0] if names and isinstance(names, list) else ""))),
    )
