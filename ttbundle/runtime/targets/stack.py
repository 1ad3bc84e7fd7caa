"""A target's default packages, and how they merge with a spec's into a request for the resolvers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ttbundle.runtime.bundle.lockfile import Request
from ttbundle.runtime.packages.names import name_of


class Stack(NamedTuple):
    """The packages that a target installs unless the spec names others."""

    glibc: str
    vllm_distribution: str
    vllm_version: str
    conda: Sequence[str]
    """From conda-forge: the libraries and programs that its binaries would otherwise expect of the host."""
    conda_torch: str | None = "2.13.0"
    """The version of conda-forge's CPU build of torch. With None, torch comes from the package index."""
    vllm_from_sdist: bool = False
    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ("intel-openmp", "torchaudio", "torchcodec", "triton")
    """vLLM lists these, but they need CUDA or another build of torch, and text serving never imports them."""
    modules: Sequence[str] = ()
    """The modules that the stack provides besides torch and vLLM. A built wheel need not require them."""
    installed_bytes: int = 3 * 10**9
    """About how large the environment is, for `doctor`."""

    def request(
        self,
        target: str,
        *,
        python: str,
        vllm: str | None,
        torch: str | None,
        requirements: Sequence[str],
        hub_wheels: Mapping[str, str],
    ) -> Request:
        """Return the request to resolve: these defaults, each replaced by the spec's choice if it has one."""
        named = {name_of(text) for text in requirements}

        def unnamed(texts: Sequence[str]) -> tuple[str, ...]:
            return tuple(text for text in texts if name_of(text) not in named)

        from_conda, from_index = [], []
        if self.conda_torch:
            from_conda = [f"pytorch =={torch or self.conda_torch} cpu_generic*", "torchvision * cpu*"]
        elif torch:
            from_index = [f"torch=={torch}"]
        return Request(
            target=target,
            python=python,
            glibc=self.glibc,
            conda=(
                f"python {python}.*",
                *from_conda,
                "ca-certificates",
                # Some wheels expect the host to have these. libgcc contains libatomic.
                "libgcc",
                "libstdcxx",
                "libzlib",
                *self.conda,
            ),
            vllm=f"{self.vllm_distribution}=={vllm or self.vllm_version}",
            vllm_from_sdist=self.vllm_from_sdist,
            requirements=tuple(sorted({*unnamed(self.requirements), *requirements})),
            constraints=tuple(self.constraints),
            overrides=(*unnamed(self.overrides), *from_index),
            excludes=unnamed(self.excludes),
            hub_wheels=dict(sorted(hub_wheels.items())),
        )
