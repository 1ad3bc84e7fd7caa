"""Quicker ways to the same results, while vLLM starts. They change memory only, and store nothing.

Each is tied to a name in a library. Where a version has no such name, the library goes its own slow way.
"""

from __future__ import annotations

import copy
import gc
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ttbundle.runtime.engine import NO_COMPILER
from ttbundle.runtime.engine.fork import Errand

_INDEXER = "transformers.utils.import_utils"
_INDEX = "create_import_structure_from_path"
_OVERRIDES, _AMEND_COMPILER = "vllm.env_override", "_patch_inductor_fallback_allow_list"
_DECLINED = {
    # All of torch's compiler, to amend one list in it. `_amend_compiler` does that if it is ever used.
    "torch._inductor.lowering": (_OVERRIDES, _AMEND_COMPILER),
    # For AMD's GPUs.
    "pandas": ("vllm._aiter_ops", "<module>"),
}
"""Imports that vLLM tries and can do without, each with the one module and function that is refused it."""


@contextmanager
def shortcuts() -> Iterator[None]:
    """Import vLLM inside this, before any other library."""
    if "vllm" in sys.modules:
        yield
        return
    survey, list_packages = Errand(_survey_transformers), metadata.packages_distributions
    path = list(sys.path)

    def listed_packages() -> Any:
        return (sys.path == path and (survey.result() or {}).get("packages")) or list_packages()

    metadata.packages_distributions = listed_packages
    inspect.getmodule = _knowing_frames(inspect.getmodule)
    after = {
        _INDEXER: lambda module: _take_index(module, survey),
        "torch._inductor.graph": _amend_compiler,
        "vllm.model_executor.models.registry": _inspect_in_a_copy,
        "vllm.tokenizers.hf": _copy_by_pickling,
    }
    sys.meta_path.insert(0, _Watcher(after))
    try:
        yield
    finally:
        metadata.packages_distributions = list_packages
        survey.wait()


@contextmanager
def importing_vllm() -> Iterator[None]:
    """Around imports of vLLM's own modules. A model's code may use torch.compile as it likes."""
    # Importing makes millions of objects and next to no garbage.
    gc.disable()
    # Decorating a few of the sampler's small functions would import the compiler.
    unset = NO_COMPILER not in os.environ
    os.environ.setdefault(NO_COMPILER, "1")
    try:
        yield
    finally:
        if unset:
            del os.environ[NO_COMPILER]
        gc.freeze()
        gc.enable()


class _Watcher:
    """Acts on certain modules as soon as they have been imported."""

    def __init__(self, after: Mapping[str, Callable[[ModuleType], object]]) -> None:
        self._after = after

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name in _DECLINED and _importer() == _DECLINED[name]:
            raise ImportError(name)
        spec = PathFinder.find_spec(name, path) if name in self._after else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._after[name](module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec


def _importer() -> tuple[str, str]:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _amend_compiler(_: ModuleType) -> None:
    if amend := getattr(sys.modules.get(_OVERRIDES), _AMEND_COMPILER, None):
        amend()


def _survey_transformers() -> dict[str, Any]:
    """On import, transformers reads the source of all its models twice, and may list every installed file.

    A copy does that on another core, while this process imports torch.
    """
    metadata.packages_distributions = packages = cache(metadata.packages_distributions)
    for package in ("transformers", "transformers.utils"):
        spec = find_spec(package)
        assert spec
        sys.modules[package] = module_from_spec(spec)  # Not executed, as that would import torch.
    models = Path(sys.modules["transformers"].__path__[0], "models")
    index = getattr(import_module(_INDEXER), _INDEX)(models)
    return {"models": models, "index": index, "packages": packages.cache_info().currsize and packages()}


def _take_index(indexer: ModuleType, survey: Errand) -> None:
    if found := survey.result():
        index, places = getattr(indexer, _INDEX), (found["models"], found["models"] / "__init__.py")
        vars(indexer)[_INDEX] = lambda path: found["index"] if Path(path) in places else index(path)


def _knowing_frames(getmodule: Callable[..., ModuleType | None]) -> Callable[..., ModuleType | None]:
    """torch asks for its caller's module with each operator, and Python resolves every module's path."""

    def module_of(thing: object, *more: object) -> ModuleType | None:
        if inspect.isframe(thing):
            module = sys.modules.get(thing.f_globals.get("__name__", ""))
            if getattr(module, "__file__", None) == thing.f_code.co_filename:
                return module
        return getmodule(thing, *more)

    return module_of


def _inspect_in_a_copy(registry: ModuleType) -> None:
    """vLLM inspects a model class that is new to it in a new interpreter, which imports everything again."""
    if anew := getattr(registry, "_run_in_subprocess", None):
        vars(registry)["_run_in_subprocess"] = lambda work: Errand(work).result() or anew(work)


def _copy_by_pickling(tokenizers: ModuleType) -> None:
    """vLLM copies the tokenizer for each thread. pickle follows deepcopy's protocol, but in C."""

    def deepcopy(tokenizer: object) -> object:
        try:
            return pickle.loads(pickle.dumps(tokenizer, pickle.HIGHEST_PROTOCOL))
        except Exception:
            return copy.deepcopy(tokenizer)

    if getattr(tokenizers, "copy", None) is copy:
        vars(tokenizers)["copy"] = SimpleNamespace(**vars(copy) | {"deepcopy": deepcopy})
