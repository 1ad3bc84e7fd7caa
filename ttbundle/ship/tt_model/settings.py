"""Translating the variables and arguments with which a tt-model bundle starts vLLM into a spec's tables.

tt-model serves by run.sh, which authors edit, so the script overrides the manifest. It is parsed, never run.
"""

import json
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from posixpath import normpath

from pydantic import ValidationError

from ttbundle.recipe.tt_model import CAPABILITIES, RESOURCES
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.secrets import has_secret
from ttbundle.runtime.base.tables import Table
from ttbundle.runtime.bundle.plan import UNNAMED
from ttbundle.runtime.engine.arguments import ADDITIONAL_CONFIG, Option, additional_config, split_options
from ttbundle.runtime.engine.owned import owned_argument
from ttbundle.runtime.launch.environment import owned_variable
from ttbundle.runtime.targets import target_for
from ttbundle.ship.tt_model.manifest import TtModelManifest, check_storable
from ttbundle.spec.schema import Drafter, Serve

_TARGET = target_for("tenstorrent")
_EXPORT = re.compile(r"^([ \t]*)export[ \t]+(\w+)=(.*)$", re.MULTILINE)
_COMMAND = re.compile(r'^CMD=\((.*?) "\$@"\)', re.MULTILINE | re.DOTALL)
_SERVER = "vllm.entrypoints.openai.api_server"
_STOCK = ("TT_VLLM_BUILTIN_MODELS", "TT_METAL_VISIBLE_DEVICES")
"""Variables that are not imported: every generated run.sh sets them, and so does our launcher."""
_LOADED = ("MODEL_WEIGHTS_DIR", "HF_MODEL")
"""The model's code loads the weights that the first of these variables names, whatever --model says."""
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TEMPLATE = "chat_template.jinja"


class Invocation:
    """A bundle's variables and vLLM arguments. The method for each table removes those that it translates."""

    def __init__(self, manifest: TtModelManifest, script: str, left: list[str]) -> None:
        """Read run.sh's text, or else the manifest. What cannot be carried over is added to `left`."""
        self.manifest, self.left, self.env = manifest, left, dict[str, str]()
        self.copies: dict[str, str] = {}
        """The bundle's files that the arguments name, by their paths beside the spec."""
        command = _COMMAND.search(script)
        words = _words(command[1].replace("\\\n", " ")) if command else []
        if _SERVER in words:
            self.flags = split_options(words[words.index(_SERVER) + 1 :])
            self._read_variables(script)
            return
        if script:
            left.append("run.sh: not in tt-model's form, so only the manifest was read")
        settings = {key: getattr(manifest, key) for key in (*RESOURCES, *CAPABILITIES.values())}
        if config := manifest.config:
            settings["additional_config"] = json.dumps(config if "tt" in config else {"tt": config})
        args = [f"--{key}={value}" for key, value in settings.items() if value]
        self.flags, self.env = split_options([*args, *manifest.extra_args]), dict(manifest.env)

    def _read_variables(self, script: str) -> None:
        exports = _EXPORT.findall(script)
        for indent, name, rest in exports:
            value = re.sub(rf"^\$\{{{name}:?-(.*)\}}$", r"\1", next(iter(_words(rest)), ""))
            computed = bool(indent or re.search(r"[$`]", value))
            if name in _LOADED:
                self.env[name] = self.env.get("HF_MODEL", "") if value == "$HF_MODEL" else value
            elif computed and not owned_variable(name):
                self.left.append(f"variable {name}: run.sh computes it")
            elif not computed and name not in _STOCK:
                self.env[name] = value
        for name in sorted(self.manifest.env.keys() - {name for _, name, _ in exports}):
            self.left.append(f"variable {name}: in the manifest, but run.sh does not set it")
        if re.search(r"^[^#\n]*(CMD\+=|\bunset\s|\bsource\s)", script, re.MULTILINE):
            self.left.append("run.sh: its lines with CMD+=, unset or source")

    def tables(self, names: Collection[str], *, prepares: bool) -> Table:
        """Return a spec's tables, except its packages and code. `names` are the bundle's files.

        `prepares` says that the bundle has a prepare_model_dir.py, which creates its model's folder.
        """
        return {
            "weights": self._weights(prepares),
            "target": self._target(),
            "adapter": {
                "arch": self.manifest.arch_name or None,
                "main_class": self.manifest.main_class or None,
            },
            "serve": self._serve(names),
            "drafter": self._drafter(),
            "env": self.env,
        }

    def _remove(self, given: list[Option]) -> None:
        self.flags = [option for option in self.flags if option not in given]

    def _take(self, flag: str) -> str | None:
        """Remove a flag, and return its last value, as vLLM would use."""
        self._remove(given := [option for option in self.flags if option.flag == flag and not option.keys])
        return " ".join(given[-1].values) if given else None

    def _take_variables(self, table: str) -> dict[str, str]:
        """Remove the variables that stand for a table's keys, and return their values by those keys."""
        keys = {name: key.partition(".") for name, key in _TARGET.variable_keys.items() if name in self.env}
        return {key: self.env.pop(name) for name, (top, _, key) in keys.items() if top == table}

    def _weights(self, prepares: bool) -> Table:
        """Name the weights that the chips load, and the repo whose config vLLM reads if that is another."""
        own, revision = self.manifest.repo, self.env.pop("TT_MODEL_WEIGHTS_REVISION", self.manifest.revision)
        model = self._take("--model") or ("$HERE/model-dir" if prepares else own)
        revisions = {own: revision}
        if flagged := self._take("--revision"):
            revisions[model if _REPO.fullmatch(model) else own] = flagged
        if self._take("--tokenizer-revision") not in (None, revisions.get(model, revision)):
            self.left.append("argument --tokenizer-revision: the tokenizer comes with the weights")
        loaded = next(filter(None, [self.env.pop(name, "") for name in _LOADED]), model)
        config_from: str | None = self._take("--hf-config-path") or model
        if not all(each == own or _REPO.fullmatch(each or "") for each in (loaded, config_from)):
            self.left.append(
                "the model's folder, whose files only its host knows: check weights.repo, and set "
                "weights.config_from to the repo of its config.json, or delete it if that is the same"
            )
            # An empty config_from is invalid on purpose: the user must fix it before the spec builds.
            loaded, config_from = loaded if _REPO.fullmatch(loaded) else own, ""
        elif config_from == loaded:
            config_from = None
        elif pin := revisions.get(config_from or ""):
            config_from = f"{config_from}@{pin}"
        # Keep the generic model name, since the bundle's code has only run with that one.
        weights = {"repo": loaded, "revision": revisions.get(loaded) or None, "model_name": UNNAMED}
        return weights | {"config_from": config_from} if loaded else {}

    def _target(self) -> Table:
        manifest, config = self.manifest, {}
        self._remove(given := [option for option in self.flags if option.means(ADDITIONAL_CONFIG)])
        try:
            check_storable(whole := additional_config(word for option in given for word in option.words))
            config = {**whole.pop("tt", {})}
            self.left += [f"argument {ADDITIONAL_CONFIG}: its key {key}" for key in whole]
        except (BadUsage, ValueError, TypeError, RecursionError):
            self.left.append(f"argument {ADDITIONAL_CONFIG}: not a JSON object")
        self.left += [
            f"the manifest's {key} = {value}, which its launch ignores; add it to [target.config] if needed"
            for key in ("fabric_config", "trace_region_size")
            if (value := getattr(manifest, key)) and key not in config
        ]
        mesh = manifest.topology or f"(1, {manifest.devices or manifest.device_count})"
        exported = {key: value for key, value in self._take_variables("target").items() if value}
        return {"kind": _TARGET.kind, "arch": manifest.arch, "mesh": mesh, **exported, "config": config}

    def _template(self, names: Collection[str]) -> list[str]:
        """Return the --chat-template arguments. If the bundle lacks the file, the user must supply it."""
        if (template := self._take("--chat-template")) is None:
            return []
        path = normpath(re.sub(r"^\$(HERE|\{HERE\})/", "", template))
        if path in names:
            self.copies[_TEMPLATE] = path
        elif re.search(r"\{[{%#]", template) and not has_secret(template):
            return ["--chat-template", template]
        else:
            self.left.append(
                f"argument --chat-template: its file is not in the bundle; save it as {_TEMPLATE}"
            )
        return ["--chat-template", _TEMPLATE]

    def _serve(self, names: Collection[str]) -> Table:
        serve: Table = {}
        for key in [key for key in Serve.model_fields if key != "args"]:
            flag = "--" + key.replace("_", "-")
            given = [option for option in self.flags if option.flag in (flag, f"--no-{flag[2:]}")]
            # A value that the schema rejects for this key, such as 32k, stays in `args`.
            with suppress(ValidationError, IndexError):
                values = given[-1].values
                value = values[0] if len(values) == 1 else values or given[-1].flag == flag
                if "$" not in str(value):
                    serve |= Serve.model_validate({key: value}, strict=False).written()
                    self._remove(given)
        if "tool_call_parser" in serve:
            self._take("--enable-auto-tool-choice")
        args = self._template(names)
        for option in self.flags:
            name = f"argument {option.flag}" if option.flag else "an argument"
            if not option.flag or any(has_secret(word) or "\0" in word for word in option.words):
                self.left.append(f"{name}: it contains a secret, or is malformed")
            elif owned := owned_argument(option.words):
                self.left.append(f"{name}: {owned[0][1]}")
            elif any("$" in word for word in option.words):
                self.left.append(f"{name}: the shell computes it")
            else:
                args += option.words
        return serve | {"args": args}

    def _drafter(self) -> Table | bool | None:
        given = {key: value for key, value in self._take_variables("drafter").items() if key}
        for each in self.manifest.auxiliary_weights:
            if each.repo_id != given.get("weights", "").partition("@")[0]:
                self.left.append(f"auxiliary weights {each.repo_id}")
            elif each.revision and "@" not in given["weights"]:
                given["weights"] += f"@{each.revision}"
        if not given or given.get("kind") == "":
            return False if given else None
        try:
            drafter = Drafter.model_validate(given, strict=False).model_dump()
        except ValidationError:
            self.left.append("the drafter's variables: write [drafter], with its weights on the Hub")
            return None
        for key in sorted(drafter.keys() - {*given, "kind", "weights"}):
            self.left.append(f"drafter.{key}: no variable sets it, so check ttbundle's default")
        return drafter


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return ["$unreadable"]
