"""The start-up hooks: in-memory patches that make vLLM start and stop sooner, with the same results.

The largest of them, the early fork, has a module of its own.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from threading import Timer
from types import ModuleType
from typing import Any, NoReturn

from ttbundle.runtime.base.safe_fork import gc_paused, start_in_fork
from ttbundle.runtime.engine import BOOTED_VERSIONS, NO_COMPILER

_HEAD_START_SECONDS = 0.2
"""How long the tokenizer's copies are delayed, so that the API server can start the engine first."""


def is_booted_version() -> bool:
    """Return whether the installed vLLM is one of BOOTED_VERSIONS."""
    return getattr(import_module("vllm"), "__version__", "").partition("+")[0] in BOOTED_VERSIONS


class _OverridesLoader(SourceFileLoader):
    """Loads vLLM's patches of torch. With the compiler off, it skips one that would import all of it."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        # vLLM sets its version before it imports this module.
        spec = (
            PathFinder.find_spec(name, path) if name == "vllm.env_override" and is_booted_version() else None
        )
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.get_data(self.path)
        if os.environ.get(NO_COMPILER) == "1":
            source = source.replace(b"\n_patch_inductor_fallback_allow_list()\n", b"\n\n")
        with gc_paused():  # This is where torch is imported.
            exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))


def import_vllm() -> bool:
    """Import the package vllm, and return whether it is one of BOOTED_VERSIONS. No other is patched."""
    sys.meta_path.insert(0, _OverridesLoader)
    try:
        return is_booted_version()
    finally:
        sys.meta_path.remove(_OverridesLoader)


def inspect_models_in_a_fork() -> None:
    """Have vLLM inspect a new model class in a fork, and not in an interpreter that imports it all again."""
    # The API server, the engine and that inspection all need the loader, which brings in the registry.
    import_module("vllm.model_executor.model_loader")
    registry = vars(import_module("vllm.model_executor.models.registry"))
    in_new_interpreter = registry["_run_in_subprocess"]
    registry["_run_in_subprocess"] = lambda work: start_in_fork(work)() or in_new_interpreter(work)


def copy_tokenizer_meanwhile() -> None:
    """Have vLLM make its per-thread tokenizer copies while the engine loads, instead of beforehand."""
    renderer = vars(import_module("vllm.renderers.hf"))
    make_pool: Callable[[Any, int], Any] = renderer["maybe_make_thread_pool"]

    def make_empty_pool(tokenizer: Any, copies: int) -> None:
        kind = type(tokenizer)
        make_pool(tokenizer, 0)
        # A changed class means that vLLM pooled this tokenizer. A call that finds the pool empty adds a copy.
        for _ in range(copies if type(tokenizer) is not kind else 0):
            Timer(_HEAD_START_SECONDS, tokenizer.convert_ids_to_tokens, [0]).start()

    renderer["maybe_make_thread_pool"] = make_empty_pool


def skip_last_collection() -> None:
    """Keep an engine that is shutting down from collecting its garbage. `exit_engine` follows at once."""
    state = import_module("vllm.distributed.parallel_state")

    def clean_up() -> None:
        # vLLM's own clean-up also empties the GPU's cache, which raises an error on Tenstorrent's chips.
        state.destroy_model_parallel()
        state.destroy_distributed_environment()

    vars(import_module("vllm.v1.engine.core"))["cleanup_dist_env_and_memory"] = clean_up


def exit_engine(code: int) -> NoReturn:
    """Close the devices and end the engine's process, without the seconds of unloading Python's modules."""
    gc.unfreeze()
    base = import_module("vllm.v1.worker.worker_base").WorkerBase
    # The plugin closes its mesh in `__del__`, which Python never calls while vLLM's threads are alive.
    for worker in [each for each in gc.get_objects() if issubclass(type(each), base)]:
        if hasattr(worker, "__del__"):
            worker.__del__()
    _exit_with(ctypes.PyDLL(None).exit, code)  # C's exit() runs the destructors that close the driver.


def exit_api_server() -> NoReturn:
    """Exit at once after the API server's clean shutdown. It has no device, so nothing is left to close."""
    _exit_with(os._exit, 0)


def _exit_with(end: Callable[[int], NoReturn], code: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    end(code)
