"""The variables and arguments that a tt-model bundle starts vLLM with.

tt-model serves by run.sh, which authors edit, so the script outranks the manifest. It is read, never run.
"""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass

from ttbundle.recipe.tt_model import CAPABILITIES, RESOURCES
from ttbundle.runtime.engine.arguments import last_value
from ttbundle.runtime.launch.owned import owned_variable
from ttbundle.ship.tt_model.manifest import Manifest

_EXPORT = re.compile(r"^([ \t]*)export[ \t]+(\w+)=(.*)$", re.MULTILINE)
_COMMAND = re.compile(r'^CMD=\((.*?) "\$@"\)', re.MULTILINE | re.DOTALL)
_SERVER = "vllm.entrypoints.openai.api_server"
_STOCK = ("TT_VLLM_BUILTIN_MODELS", "HF_MODEL", "TT_METAL_VISIBLE_DEVICES")
"""What every generated script sets to a plain value, and our launcher sets for itself."""
_LOADED = ("HF_MODEL", "MODEL_WEIGHTS_DIR")


@dataclass(frozen=True)
class Launch:
    """vLLM's variables and arguments, and what could not be carried over."""

    env: dict[str, str]
    args: list[str]
    left: list[str]


def read_launch(manifest: Manifest, script: str) -> Launch:
    """Read the launch from run.sh's text, or from the manifest if that is not in tt-model's form."""
    command = _COMMAND.search(script)
    words = _words(command[1].replace("\\\n", " ")) if command else []
    if _SERVER not in words:
        left = ["run.sh: not in tt-model's form, so only the manifest was read"] if script else []
        return Launch(manifest.env, _manifest_args(manifest), left)
    args = words[words.index(_SERVER) + 1 :]
    env, left, seen, model = {}, [], set(), last_value(args, "--model")
    for indent, name, rest in _EXPORT.findall(script):
        seen.add(name)
        value = next(iter(_words(rest)), "")
        value = re.sub(rf"^\$\{{{name}:?-(.*)\}}$", r"\1", value)
        computed = bool(indent or re.search(r"[$`]", value))
        if name in _LOADED and value not in (model, "$HF_MODEL"):
            left.append(f"variable {name}: the chips load what it names, and not --model; check [weights]")
        if owned_variable(name) and (computed or name in _STOCK):
            continue
        if computed:
            left.append(f"variable {name}: run.sh computes it")
        else:
            env[name] = value
    left += [
        f"variable {name}: in the manifest, but run.sh does not set it"
        for name in manifest.env
        if name not in seen
    ]
    if re.search(r"^[^#\n]*(CMD\+=|\bunset\s|\bsource\s)", script, re.MULTILINE):
        left.append("run.sh: its lines with CMD+=, unset or source")
    return Launch(env, args, left)


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return ["$unreadable"]


def _manifest_args(manifest: Manifest) -> list[str]:
    resources = manifest.resources
    settings = {key: getattr(resources, key) for key in RESOURCES}
    settings |= {ours: getattr(manifest.capabilities, theirs) for theirs, ours in CAPABILITIES.items()}
    if resources.tt_additional_config:
        config = resources.tt_additional_config
        settings["additional_config"] = json.dumps(config if "tt" in config else {"tt": config})
    return [*(f"--{key}={value}" for key, value in settings.items() if value), *resources.extra_args]
