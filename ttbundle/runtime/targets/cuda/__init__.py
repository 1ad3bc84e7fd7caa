"""NVIDIA GPUs, through vLLM's official wheel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from ttbundle.runtime.base.console import counted
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Part
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.targets.cuda import settings
from ttbundle.runtime.targets.drafting import Draft, DraftOptions, Model
from ttbundle.runtime.targets.interface import (
    Claim,
    DeployRequirements,
    Finding,
    HardwareSummary,
    ImportCheck,
    Launch,
    SpecKey,
    Target,
    TargetPlan,
)
from ttbundle.runtime.targets.stack import Stack


class Cuda(Target):
    """Serves on one NVIDIA GPU, or on several with tensor parallelism."""

    kind = suffix = "cuda"
    stack = Stack(
        glibc="2.31",
        vllm_distribution="vllm",
        vllm_version="0.32.0",
        conda_torch=None,
        # Triton compiles C as it runs, and torch.compile may compile C++.
        conda=("gcc 14.*", "gxx 14.*", "sysroot_linux-64 2.28.*"),
        # FlashInfer and DeepGEMM compile CUDA. Unpinned, this resolves to the nvcc that matches torch's CUDA.
        requirements=("cuda-toolkit[cccl,nvcc]",),
        excludes=(),
        installed_bytes=10 * 10**9,
    )
    spec_keys = {"gpus": SpecKey(int, "How many GPUs: the tensor-parallel size.", default=1)}  # noqa: RUF012
    owned_variables = settings.OWNED_VARIABLES
    device_overrides = (settings.GRANT, settings.ORDER)
    notable_variables = ("CUDA_VISIBLE_DEVICES", "NCCL_", "PYTORCH_")
    known_failures = settings.KNOWN_FAILURES

    def problems(self, profile: Profile) -> Iterable[tuple[str, str]]:
        if not 1 <= settings.gpu_count(profile) <= settings.MOST_GPUS:
            yield "target.gpus", f"must be from 1 to {settings.MOST_GPUS}"
        for flag in settings.device_flags_in(profile.args):
            yield "serve.args", f"must not contain {flag}: set target.gpus"

    def describe(self, profile: Profile) -> HardwareSummary:
        count = settings.gpu_count(profile)
        return HardwareSummary(counted(count, "NVIDIA GPU"), count, f"cuda x{count}" if count > 1 else "")

    def draft(self, model: Model, options: DraftOptions) -> Draft:
        from ttbundle.runtime.targets.cuda import draft

        return draft.draft(model, options)

    def require_host(self, profiles: Iterable[Profile], environ: Mapping[str, str], *, stock: bool) -> None:
        from ttbundle.runtime.targets.cuda import gpus, host, wheels

        needs = wheels.STOCK if stock else wheels.Needs(0, {})
        gpus.candidates(host.Host(environ), needs, min(map(settings.gpu_count, profiles)))

    def parts(self) -> Sequence[Part]:
        from ttbundle.runtime.engine.caches import CompileCachesPart

        return (CompileCachesPart(),)

    def import_check(self, bundle: Bundle) -> ImportCheck:
        return ImportCheck(check=f"{__name__}.import_check:whole_stack")

    def resolve(self, launch: Launch, options: Mapping[str, str]) -> None:
        for flag in settings.device_flags_in(launch.vllm_args):
            hint = f"Set target.gpus in the spec or a profile, and choose the GPUs with {settings.GRANT}."
            raise BadUsage(f"a cuda bundle does not take {flag}", hint)

    def plan(self, launch: Launch) -> TargetPlan:
        from ttbundle.runtime.targets.cuda import start

        return start.plan(launch)

    def check(self, launch: Launch) -> Sequence[Finding]:
        from ttbundle.runtime.targets.cuda import checks

        return checks.for_launch(launch)

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        from ttbundle.runtime.targets.cuda import start

        return start.claim(launch, waiting)

    def is_present(self, environ: Mapping[str, str]) -> bool:
        from ttbundle.runtime.targets.cuda.host import Host

        # Look for NVIDIA's driver, not a card: a card under another driver may only be driving a display.
        return Host(environ).driver_dir.is_dir()

    def check_host(self, environ: Mapping[str, str]) -> Sequence[Finding]:
        from ttbundle.runtime.targets.cuda import checks

        return checks.for_host(environ)

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        from ttbundle.runtime.targets.cuda import checks

        return checks.try_bundle(launch, env)

    def deploy_requirements(self, launch: Launch) -> DeployRequirements:
        return DeployRequirements(
            modules=("nvidia", "nvidia_uvm"),
            # The devices' names in /proc/devices differ between drivers, and with NVLink switches.
            device_classes=("nvidia*",),
            # GPU locks are flocks in sysfs, so a container must mount the host's sysfs to share them.
            run_options=(
                "--gpus all",
                *(f"-v {path}:{path}:ro" for path in ("/sys/devices", "/sys/bus/pci")),
            ),
            after=("nvidia-persistenced.service", "nvidia-fabricmanager.service"),
            limits={"nvidia.com/gpu": settings.gpu_count(launch.profile)},
        )
