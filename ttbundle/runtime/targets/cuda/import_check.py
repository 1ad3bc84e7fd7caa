"""This target's part of the import check. It runs inside the installed environment, and needs no GPU."""

import os
from collections.abc import Iterator
from importlib import import_module

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.engine.import_check import ModelToCheck, step
from ttbundle.runtime.targets.cuda.settings import GRANT

_EXTENSION = """\
#include <Python.h>
#include "cuda.h"
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "ttbundle_check"};
PyMODINIT_FUNC PyInit_ttbundle_check(void) { return PyModule_Create(&module); }
"""


def whole_stack(model: ModelToCheck) -> Iterator[Failure]:
    """Check that torch is a CUDA build, and that Triton can build and load a Python extension."""
    os.environ[GRANT] = ""
    with step("torch does not import", "Check that the spec's packages fit its version of torch."):
        torch = import_module("torch")
    if not torch.version.cuda:
        yield Failure(
            f"torch {torch.__version__} was built without CUDA", "Give a CUDA build of it, or none."
        )
    with step("Triton cannot compile C", "Check that the spec leaves CC alone, or names a working compiler."):
        headers = import_module("triton.backends.nvidia.driver").include_dirs
        build = import_module("triton.runtime.build").compile_module_from_src
        build(_EXTENSION, "ttbundle_check", include_dirs=headers)
    with step("vLLM does not import", "Check that the spec's packages fit its version of vLLM."):
        platform = import_module("vllm.platforms").current_platform
    # With no GPU, vLLM detects no platform, and it cannot build its argument parser without a device type.
    platform.device_type = platform.device_type or "cuda"
