"""The host's own processor, through vLLM's CPU build."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import NO_COMPILER
from ttbundle.runtime.engine.arguments import last_value, split_options
from ttbundle.runtime.targets.interface import Claim, Finding, Launch, Proof, TargetPlan

_BINDING = "VLLM_CPU_OMP_THREADS_BIND"


class Cpu:
    overrides: Sequence[str] = ()
    known_failures: Sequence[tuple[str, Failure]] = (
        (
            r"KV cache is needed|No available memory for the cache blocks",
            Failure(
                "the context does not fit in the KV cache",
                "Lower --max-model-len, or enlarge the cache with --env VLLM_CPU_KVCACHE_SPACE=<GiB>.",
            ),
        ),
    )

    def plan(self, launch: Launch) -> TargetPlan:
        if launch.mock_mesh:
            raise BadUsage(
                f"{launch.bundle.plan.name} runs on the CPU, so it has no mesh to mock", "Drop --mock-mesh."
            )
        chosen = {**launch.profile.env, **launch.extra_env}
        # Left alone, vLLM takes nine tenths of the memory, and pins itself to cores that others may use.
        env = {"VLLM_CPU_KVCACHE_SPACE": "1", _BINDING: "nobind"}
        if chosen.get(_BINDING, "nobind") == "nobind":
            # The worker's own process exists only to bind its threads, and would import everything again.
            env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Compiling the model needs a C++ compiler, which a bundle does not have.
        args = ["--enforce-eager"]
        if not any(option.flag == "--no-enforce-eager" for option in split_options(launch.vllm_args)):
            # Even then the sampler compiles, on the first request for logprobs.
            env[NO_COMPILER] = "1"
        if last_value(launch.vllm_args, "--max-model-len") is None:
            args += ["--max-model-len", "auto"]
        return TargetPlan(
            env={name: value for name, value in env.items() if name not in chosen},
            args=args,
            engine_modules=("vllm.v1.worker.cpu_worker",),
        )

    def check(self, launch: Launch) -> Sequence[Finding]:
        return ()

    def claim(self, launch: Launch, waiting: Callable[[str], None]) -> AbstractContextManager[Claim]:
        return nullcontext(Claim(self.plan(launch)))

    def after_install(self, bundle: Bundle, environ: Mapping[str, str]) -> None:
        pass

    def needs(self, launch: Launch) -> None:
        return None

    def proof(self, bundle: Bundle) -> Proof:
        return Proof()

    def survey(self, host_root: Path) -> Sequence[Finding]:
        return ()

    def diagnose(self, launch: Launch, env: Mapping[str, str]) -> Sequence[Finding]:
        return ()


TARGET = Cpu()
