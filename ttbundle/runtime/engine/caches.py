"""What vLLM and its compilers keep between starts, as parts of the bundle.

Each cache keys an entry on all of its inputs, so the files from two hosts can be merged.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Incoming, Listing, Part, Report, below
from ttbundle.runtime.engine import COMPILE_CACHES, VLLM_CACHE

_MODEL_INFO = "modelinfos"


class _Cache(Part):
    paths: Sequence[str]

    def files_in(self, folder: Path) -> Iterable[str]:
        """Name the files to pack from one of `paths`."""
        return (name for name, _ in walk(folder, skip=_is_left_out))

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        for base in dict.fromkeys((bundle.root, bundle.state)):
            for path in self.paths:
                yield Listing.of(path, base / path, dict.fromkeys(self.files_in(base / path), ""))

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        names = (f"{path}/{name}" for path in self.paths for name in below(path, digests))
        return nullcontext({name: None if os.path.lexists(root / name) else () for name in names})


class ModelInfoPart(_Cache):
    """vLLM's cache of what it has found out about each model class. It saves a first start one subprocess."""

    name = "model information"
    paths = (f"{VLLM_CACHE}/{_MODEL_INFO}",)

    def files_in(self, folder: Path) -> Iterable[str]:
        return (path.name for path in folder.glob("[!.]*.json"))


class CompileCachesPart(_Cache):
    """The caches of vLLM, Triton and torch.compile, for a target on which those compile."""

    name = "caches"
    option = "warm"
    paths = COMPILE_CACHES

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        yield from (found := [*super().listings(bundle, environ, report)])
        if not any(each.tree.files for each in found):
            say("This bundle has not booted on a GPU, so it has no warm caches to pack")


def _is_left_out(name: str, entry: os.DirEntry[str]) -> bool:
    """Return whether to skip a file: a lock file, log, temporary file, symlink, or ModelInfoPart's folder."""
    unfinished = entry.name.startswith((".tmp", "tmp.")) or entry.name.endswith((".lock", ".tmp", ".log"))
    return unfinished or entry.is_symlink() or name == _MODEL_INFO
