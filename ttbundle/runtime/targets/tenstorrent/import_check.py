"""Whether ttnn, the model's code, the plugin and vLLM fit. This runs inside the installed environment."""

import os
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine.import_check import ModelToCheck, describe_error, step
from ttbundle.runtime.targets.tenstorrent.calls import mismatches, plugin_calls
from ttbundle.runtime.targets.tenstorrent.failures import MODEL_AND_PLUGIN_HINT

_PLUGIN = "vllm_tt_plugin"
_MODEL = "the model's code"
_PARTS = {"ttnn": "ttnn", "vllm": "vLLM", _PLUGIN: "the plugin", "models": _MODEL}
_VERSIONS_HINT = "Give versions that were made for each other, under [packages] or with --wheel."
_MISSING_HINT = (
    "Check adapter.main_class. With no [adapter], give a version of tt-metal's models/ folder that has it."
)
_MOST_RETRIES = 20


def ttnn_alone(model: ModelToCheck) -> list[Failure]:
    """Check what can be checked of a bundle that has no plugin."""
    with step("ttnn does not import", "Check that its wheel fits the bundle's Python, numpy and torch."):
        import_module("ttnn")
    return []


def whole_stack(model: ModelToCheck) -> Iterator[Failure]:
    """Yield each mismatch between ttnn, the model, the plugin and vLLM. Raise one that blocks the check."""
    ttnn_alone(model)
    with step("the plugin and vLLM disagree", _VERSIONS_HINT):
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
    if not type(current_platform).__module__.startswith(_PLUGIN):
        raise Failure(f"vLLM chose {type(current_platform).__name__} over the plugin", _VERSIONS_HINT)
    yield from _import(f"{_PLUGIN}.worker", "the plugin")
    if not (main_class := _main_class(model)):
        return
    module, _, name = main_class.partition(":")
    yield from _import(module, _MODEL)
    if module not in sys.modules:
        return
    yield from _hidden_by(sys.modules[module])
    with step(
        f"{main_class} does not exist", "Check adapter.main_class, and the version of the model's code."
    ):
        model_class = getattr(sys.modules[module], name)
    calls = plugin_calls(Path(import_module(_PLUGIN).__path__[0]))
    if model.config.get("enable_model_warmup") is False:
        calls = [call for call in calls if not call.method.startswith("warmup")]
    for mismatch in mismatches(model_class, calls):
        yield Failure(f"{_MODEL} and the plugin disagree: {mismatch}", MODEL_AND_PLUGIN_HINT)


def _hidden_by(loaded: ModuleType) -> Iterator[Failure]:
    """Yield a failure if an installed module shadows the adapter's, whose folder is last on sys.path."""
    if (folder := os.environ.get("EXTRA_MODELS_DIR")) and loaded.__file__:
        name, code = loaded.__name__.replace(".", "/"), Path(loaded.__file__).read_bytes()
        own = [*Path(folder).glob(f"*/{name}.py"), *Path(folder).glob(f"*/{name}/__init__.py")]
        if own and all(path.read_bytes() != code for path in own):
            hint = "Give your module a name that no installed package has, also in adapter.main_class."
            yield Failure(f"{loaded.__file__} would run in place of {own[0]}", hint)


def _main_class(model: ModelToCheck) -> str | None:
    """Return the `module:Class` that the plugin will load, if that can be known before a start."""
    from vllm.model_executor.models.registry import ModelRegistry

    registered = {
        arch: f"{entry.module_name}:{entry.class_name}"
        for arch, entry in ModelRegistry.models.items()
        if arch.startswith("TT") and hasattr(entry, "module_name")
    }
    names = [model.adapter.arch] if model.adapter else model.architectures
    wanted = ["TT" + name.removeprefix("TT") for name in names]
    found = next(filter(None, map(registered.get, wanted)), None)
    if model.adapter and found != model.adapter.main_class:
        raise Failure(
            f"the plugin did not register {model.adapter.main_class} as {wanted[0]}",
            "Use a plugin that reads EXTRA_MODELS_DIR.",
        )
    # A start may register more: the plugin's test models, or all of them if it has registered none yet.
    final = registered and not model.config.get("register_test_models")
    if wanted and final and not ModelRegistry.models.keys() & wanted:
        raise Failure(
            f"the plugin has no model for {names[0]}",
            f"Give the spec an [adapter]. It has {', '.join(sorted(arch[2:] for arch in registered))}.",
        )
    return found


def _import(module: str, part: str) -> Iterator[Failure]:
    """Import `module`, and yield each failure. A missing name is faked, so a retry finds the next one."""
    for attempt in range(_MOST_RETRIES):
        try:
            import_module(module)
            return
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                yield Failure(
                    f"{part} is missing: the plugin would import {module}, and there is no {error.name}",
                    _MISSING_HINT,
                )
                return
            provider, faked = _fake_what_is_missing(error)
            # Report other kinds of error only on the first attempt, since later a fake may be their cause.
            if faked or not attempt:
                yield _import_failure(error, part, provider)
            if not faked:
                return


def _fake_what_is_missing(error: Exception) -> tuple[str, bool]:
    """Fake the module or name that `error` says is missing. Return the module's name, and whether faked."""
    owner: Any = getattr(error, "obj", None)
    if isinstance(error, ModuleNotFoundError) and error.name:
        sys.modules[error.name] = MagicMock(__path__=[], __spec__=None)
        return error.name, True
    if isinstance(error, ImportError) and error.name in sys.modules:
        owner, name = sys.modules[error.name], getattr(error, "name_from", None)  # Since Python 3.12.
    elif isinstance(error, AttributeError) and isinstance(owner, ModuleType):
        name = error.name
    else:
        return "", False
    if name:
        setattr(owner, name, type(name, (), {"__class_getitem__": classmethod(lambda cls, _: cls)}))
    return owner.__name__, bool(name)


def _import_failure(error: Exception, part: str, provider: str) -> Failure:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    user = _PARTS.get(frame.f_globals.get("__name__", "").partition(".")[0], part)
    package = provider.partition(".")[0]
    other = _PARTS.get(package, package)
    if package and isinstance(sys.modules.get(package), MagicMock):
        return Failure(
            f"{user} needs `{provider}`, which is not installed: {describe_error(error)}",
            "Add what is missing under [packages].",
        )
    if package and other != user:
        return Failure(f"{user} and {other} disagree: {describe_error(error)}", _VERSIONS_HINT)
    return Failure(f"{part} does not import: {describe_error(error)}", "Fix that line, and build again.")
