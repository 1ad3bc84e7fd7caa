"""Runs inside the installed environment, on a mock mesh: this target's part of the install's proof."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine.import_check import step


def ttnn_alone(adapter: Mapping[str, str] | None) -> None:
    with step("ttnn does not import", "Check that its wheel fits the bundle's Python, numpy and torch."):
        import_module("ttnn")


def whole_stack(adapter: Mapping[str, str] | None) -> None:
    ttnn_alone(adapter)
    misfit = "Check that the plugin's wheel was made for the spec's packages.vllm."
    with step("the plugin does not load", misfit):
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        import_module("vllm_tt_plugin.worker")
    if not type(current_platform).__module__.startswith("vllm_tt_plugin"):
        raise Failure(f"vLLM chose {type(current_platform).__name__} over the plugin's platform", misfit)
    if adapter is None:
        return
    from vllm.model_executor.models.registry import ModelRegistry

    arch = "TT" + adapter["arch"].removeprefix("TT")
    module, _, name = adapter["main_class"].partition(":")
    entry = ModelRegistry.models.get(arch)
    if (getattr(entry, "module_name", None), getattr(entry, "class_name", None)) != (module, name):
        raise Failure(
            f"the plugin did not register {adapter['main_class']} as {arch}",
            "Use a plugin that reads EXTRA_MODELS_DIR.",
        )
    with step(
        f"the adapter {adapter['main_class']} does not import",
        "Check [adapter] in the spec, and that [packages] has all that it imports.",
    ):
        getattr(import_module(module), name)
