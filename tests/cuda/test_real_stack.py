"""The real smollm2-cuda, with no GPU. It takes 20 GB with its store, so it runs only on request."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from support.bundles import clean_env, run, succeeds, ttbundle
from support.gpus import H100
from support.small import put

from ttbundle.runtime.bundle import open_bundle
from ttbundle.runtime.launch.host import lay_out
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import prepare_launch
from ttbundle.runtime.targets.cuda.start import relocate_kernels
from ttbundle.runtime.targets.cuda.wheels import STOCK, read_code

pytestmark = [pytest.mark.stack, pytest.mark.timeout(3600)]

KERNEL = """\
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 32), 1.0)

triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
triton.compile(triton.compiler.ASTSource(fill, {"out": "*fp32"}), GPUTarget("cuda", 90, 32))
"""
FLASHINFER = """\
import pathlib, sys
from flashinfer.jit.core import gen_jit_spec
spec = gen_jit_spec("fill", [pathlib.Path(sys.argv[1])])
spec.build()
print(spec.jit_library_path)
"""


@pytest.fixture(scope="module")
def bundle():
    if not (folder := os.environ.get("TTBUNDLE_TEST_CUDA_BUNDLE")):
        pytest.skip("it installs many gigabytes: name a folder for it in TTBUNDLE_TEST_CUDA_BUNDLE")
    succeeds(ttbundle("build", "smollm2-cuda", "-o", folder))
    succeeds(run(Path(folder, "install.sh"), "--bytecode=later"))  # The import check is its last step.
    return open_bundle(Path(folder), {})


@pytest.fixture
def as_the_server(bundle, scene, host):
    """Runs a command in the server's environment, with no program of the host's on its PATH."""
    gpus = host(H100)

    def run_in(*command, state="state", **more):
        environ = scene.env | {"TTBUNDLE_STATE_DIR": str(scene / state)}
        _, plan = prepare_launch(open_bundle(bundle.root, environ), environ, Options())
        lay_out(plan)
        return succeeds(run(*command, env=plan.env | {"PATH": str(bundle.venv / "bin")} | more, cwd=plan.cwd))

    # A driver that has each function that Triton calls, and in which every one fails.
    called = re.findall(
        r"\bcu[A-Z]\w+", (bundle.site_packages / "triton/backends/nvidia/driver.c").read_text()
    )
    names = {f"{name}{version}" for name in called for version in ("", "_v2")}
    source = put(scene / "cuda.c", "".join(f"int {name}(void) {{ return 999; }}\n" for name in names))
    library = (gpus.libraries / "libcuda.so.1").resolve()
    run_in("gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library)
    return run_in


def test_with_no_gpu_it_refuses_to_serve_within_a_second(bundle, tmp_path):
    began = time.monotonic()
    started = run(bundle.root / "run.sh", "--port", "0", env=clean_env(TTBUNDLE_HOST_ROOT=tmp_path))
    assert time.monotonic() - began < 1
    assert (started.returncode, "has no NVIDIA GPU" in started.stderr) == (3, True)


def test_what_is_known_before_an_install_is_what_the_wheels_hold(bundle, as_the_server):
    assert {wheel: read_code(bundle, wheel.split()[0]) for wheel in STOCK.code} == STOCK.code
    code = "import torch; print(torch.version.cuda, torch._C._cuda_getArchFlags())"
    cuda, *flags = as_the_server("python", "-c", code).stdout.split()
    assert cuda.startswith(f"{STOCK.cuda}.")
    assert flags == [f"sm_{each}" for each in read_code(bundle, "torch").machine]


def test_its_compiler_reads_no_header_or_library_of_the_hosts(bundle, scene, as_the_server):
    source = put(scene / "empty.cpp", "#include <Python.h>\n#include <string>\nstd::string text;\n")
    headers = bundle.venv / f"include/python{bundle.lock.request.python}"
    said = as_the_server("g++", "-shared", "-fPIC", "-H", "-Wl,--trace", f"-I{headers}", source)
    read = re.findall(r"^\.* ?(/\S+)", said.stdout + said.stderr, re.MULTILINE)
    assert {"Python.h", "stdio.h", "libc.so.6"} <= {Path(each).name for each in read}
    own = (f"{bundle.venv}/", f"{scene.env['TTBUNDLE_RUNTIME_DIR']}/")  # The second has its temporary files.
    assert [each for each in read if not os.path.realpath(each).startswith(own)] == []


def test_triton_builds_and_loads_its_own_extension_against_the_driver(scene, as_the_server):
    as_the_server("python", "-c", "from triton.backends.nvidia.driver import CudaUtils; CudaUtils()")
    assert list(scene.folder.glob("state/.cache/triton/*/cuda_utils*.so"))


def test_a_kernel_of_tritons_is_still_warm_in_a_state_that_has_moved(bundle, scene, as_the_server):
    script = put(scene / "kernel.py", KERNEL)
    assert as_the_server("python", script).stdout.split() == ["False"]
    (scene / "state").rename(scene / "moved")
    relocate_kernels(open_bundle(bundle.root, {"TTBUNDLE_STATE_DIR": str(scene / "moved")}))
    assert as_the_server("python", script, state="moved").stdout.split() == ["True"]


def test_flashinfer_builds_a_kernel_with_the_bundles_nvcc(bundle, scene, as_the_server):
    source = put(scene / "fill.cu", "#include <cuda/std/cstdint>\n__global__ void fill(int *x) { *x = 1; }\n")
    built = as_the_server("python", "-c", FLASHINFER, source, FLASHINFER_CUDA_ARCH_LIST="9.0a")
    assert Path(built.stdout.splitlines()[-1]).is_relative_to(scene / "state/.cache/vllm")


def test_doctor_fails_a_gpu_that_only_nvidia_smi_can_see(bundle, scene, as_the_server):
    examined = scene.ttbundle("doctor", "--json", bundle.root)
    (failed,) = (each for each in json.loads(examined.stdout)["checks"] if not each["ok"])
    assert (examined.returncode, failed["subject"]) == (3, "copy")
    assert "RuntimeError" in failed["detail"]
    assert "Traceback" not in failed["detail"]
