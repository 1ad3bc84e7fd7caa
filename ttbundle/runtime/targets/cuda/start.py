"""Planning a start, and taking the GPUs for one."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import TRITON_CACHE
from ttbundle.runtime.engine.command import context_args
from ttbundle.runtime.targets.cuda import gpus
from ttbundle.runtime.targets.cuda.host import LIBCUDA, Gpu, Host
from ttbundle.runtime.targets.cuda.settings import CACHE_VARIABLES, GRANT, ORDER, gpu_count
from ttbundle.runtime.targets.cuda.wheels import cuda_of, needs_of
from ttbundle.runtime.targets.devices import cpus_near
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan

_TOOLKIT_LIBRARIES = ("libcublas", "libcublasLt", "libcudart", "libnvrtc")


def plan(launch: Launch) -> TargetPlan:
    """Return the plan of a start on the GPUs that it would get now, or on none if this host cannot serve."""
    host, count = Host(launch.environ), gpu_count(launch.profile)
    chosen, libraries = [], []
    try:
        libraries = host.libraries()
        offered = gpus.candidates(host, needs_of(launch.bundle), count)
    except NoDevices:
        if libraries and GRANT in launch.environ:
            raise
    else:
        chosen = gpus.choose(host, offered, count)
        with suppress(NoDevices):
            chosen = gpus.pick(host, offered, count)
    return _plan(launch, chosen, libraries)


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    """Lock free GPUs. The caches need no lock here, as the compilers lock their own."""
    host, count = Host(launch.environ), gpu_count(launch.profile)
    offered = gpus.candidates(host, needs_of(launch.bundle), count)
    relocate_kernels(launch.bundle)
    with gpus.lock(host, offered, count, launch.wait, waiting) as chosen:
        yield Claim(
            plan=_plan(launch, chosen, host.libraries()),
            chips=[gpu.address for gpu in chosen],
            cpus=cpus_near(map(host.pci_dir, chosen)),
            confirm=partial(gpus.confirm, host, chosen),
        )


def _plan(launch: Launch, chosen: Sequence[Gpu], libraries: Sequence[Path]) -> TargetPlan:
    bundle = launch.bundle
    cuda = cuda_of(bundle.lock)
    toolkit = bundle.site_packages / f"nvidia/cu{cuda}"
    links = {library.name: library for library in libraries}
    # The linker needs unversioned .so names, which neither the wheels nor a container's driver provide.
    links |= {f"{name}.so": toolkit / f"lib/{name}.so.{cuda}" for name in _TOOLKIT_LIBRARIES}
    if LIBCUDA in links:
        links["libcuda.so"] = links[LIBCUDA]
    # Use a folder of symlinks: the driver's real folder has other host libraries, which shadow the bundle's.
    folder = launch.private_dir / f"cuda-{digest_of(list(map(str, links.values())))[:12]}"
    defaults = {
        "CC": str(bundle.venv / "bin/gcc"),
        "CXX": str(bundle.venv / "bin/g++"),
        "CUDA_HOME": str(toolkit),
        "LIBRARY_PATH": str(folder),
        # Otherwise Triton runs the host's ldconfig to find libcuda.
        "TRITON_LIBCUDA_PATH": str(folder),
        # Otherwise every first start waits for nvcc to compile FlashInfer's sampler.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        # FlashInfer would download kernels that bundle.lock does not pin. With no URL, vLLM uses others.
        "FLASHINFER_CUBINS_REPOSITORY": "none",
        "FLASHINFER_NO_DOWNLOAD": "1",
        # NCCL would listen on the host's network.
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return TargetPlan(
        env={
            **{name: value for name, value in defaults.items() if name not in launch.profile.env},
            **{name: str(bundle.state / path) for name, path in CACHE_VARIABLES.items()},
            GRANT: ",".join(gpu.uuid for gpu in chosen),
            ORDER: "PCI_BUS_ID",
        },
        args=["--tensor-parallel-size", str(gpu_count(launch.profile)), *context_args(launch.vllm_args)],
        library_path=[str(folder)],
        links={folder / name: library for name, library in links.items()},
    )


def relocate_kernels(bundle: Bundle) -> None:
    """Rewrite the absolute paths in Triton's cache index files, so that a moved cache stays warm."""
    for group in (bundle.state / TRITON_CACHE).glob("*/__grp__*"):
        # Skipping a bad index is safe: Triton then compiles that kernel again.
        with suppress(OSError, ValueError, LookupError, TypeError):
            listed = json.loads(group.read_bytes())["child_paths"]
            if (here := {name: str(group.with_name(name)) for name in listed}) != listed:
                write_atomic(group, json.dumps({"child_paths": here}).encode())
