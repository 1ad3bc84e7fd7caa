"""The start-up hooks: in-memory patches that make vLLM start and stop sooner, with the same results.

The largest of them, the early fork, has a module of its own.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from threading import Timer
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from ttbundle.runtime.base.safe_fork import gc_paused, start_in_fork
from ttbundle.runtime.engine import BOOTED_VERSIONS, NO_COMPILER

_INDEXER = "transformers.utils.import_utils"
_HEAD_START_SECONDS = 0.2
"""How long the tokenizer's copies are delayed, so that the API server can start the engine first."""


class _Index(NamedTuple):
    """What transformers computes at import by scanning files. `path` is the `sys.path` that was scanned."""

    path: Sequence[str]
    structures: dict[tuple[str, str | None], Any]
    """The results of its `define_import_structure`, by their arguments."""
    packages: Any
    """Python's `packages_distributions()`, if this version of transformers asks for it."""


def is_booted_version() -> bool:
    """Return whether the installed vLLM is one of BOOTED_VERSIONS."""
    return getattr(import_module("vllm"), "__version__", "").partition("+")[0] in BOOTED_VERSIONS


def _build_index() -> _Index:
    """Build the index with transformers' own code. Call it only in a fork, as it half imports the package."""
    for package in ("transformers", "transformers.utils"):
        spec = find_spec(package)
        assert spec
        sys.modules[package] = module_from_spec(spec)  # Running it would import torch.
    indexer, models = import_module(_INDEXER), Path(sys.modules["transformers"].__path__[0], "models")
    calls: list[tuple[str, str | None]] = [(str(models), "models"), (str(models / "__init__.py"), None)]
    structures = {call: indexer.define_import_structure(*call) for call in calls}
    return _Index(sys.path, structures, vars(indexer).get("PACKAGE_DISTRIBUTION_MAPPING"))


@contextmanager
def quick_imports() -> Iterator[None]:
    """Speed up the first import of vLLM, which must be in this block. Only BOOTED_VERSIONS are patched."""
    wait_for_index = cache(start_in_fork(_build_index))
    runners: dict[str, Callable[[ModuleType], None]] = {
        _INDEXER: lambda module: _run_indexer(module, wait_for_index())
    }
    if os.environ.get(NO_COMPILER) == "1":
        runners["vllm.env_override"] = _run_overrides

    class Importer(SourceFileLoader):
        @classmethod
        def find_spec(cls, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name in runners and is_booted_version() else None
            if spec and spec.origin:
                spec.loader = cls(name, spec.origin)
            return spec

        def exec_module(self, module: ModuleType) -> None:
            runners[self.name](module)

    sys.meta_path.insert(0, Importer)
    try:
        with gc_paused():
            yield
    finally:
        sys.meta_path.remove(Importer)
        wait_for_index()


def _run_indexer(module: ModuleType, index: _Index | None) -> None:
    """Execute transformers' `import_utils`, patched to use the results in `index` instead of scanning."""
    list_packages = metadata.packages_distributions
    if index and index.packages and index.path == sys.path:
        metadata.packages_distributions = lambda: index.packages
    try:
        SourceFileLoader(module.__name__, str(module.__file__)).exec_module(module)
    finally:
        metadata.packages_distributions = list_packages
    if index:
        define = module.define_import_structure
        vars(module)["define_import_structure"] = lambda module_path, prefix=None: (
            index.structures.get((str(module_path), prefix)) or define(module_path, prefix)
        )


def _run_overrides(module: ModuleType) -> None:
    """Execute vLLM's patches of torch, except one that imports the whole compiler just to quieten its log."""
    source = (
        Path(str(module.__file__)).read_bytes().replace(b"\n_patch_inductor_fallback_allow_list()\n", b"\n\n")
    )
    exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))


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
