"""The compile caches, as the part that this target adds to a bundle."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.tree import walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Incoming, Listing, Part, Report, below
from ttbundle.runtime.targets.cuda.settings import VLLM_CACHE

_TRITON = ".cache/triton"
_FOLDERS = (VLLM_CACHE, _TRITON, ".cache/inductor")


class CompileCaches(Part):
    """Each compiler names an entry by all that shaped it, so the caches of two hosts can be merged."""

    name = "caches"
    option = "warm"

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        found = False
        for base in dict.fromkeys((bundle.root, bundle.state)):
            for path in _FOLDERS:
                names = [name for name, _ in walk(base / path, skip=_stays_behind)]
                found |= bool(names)
                yield Listing.of(path, base / path, dict.fromkeys(names, ""))
        if not found:
            say("This bundle has not booted on a GPU, so it has no warm caches to pack")

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        paths = (f"{path}/{name}" for path in _FOLDERS for name in below(path, digests))
        return nullcontext({path: None if os.path.lexists(root / path) else () for path in paths})


def _stays_behind(name: str, entry: os.DirEntry[str]) -> bool:
    """Leave out locks, half-written files, and vLLM's model information, which is another part."""
    unfinished = entry.name.startswith((".tmp", "tmp.")) or entry.name.endswith((".lock", ".tmp", ".log"))
    return unfinished or entry.is_symlink() or name == "modelinfos"


def relocate_kernels(bundle: Bundle) -> None:
    """Update the absolute paths by which Triton lists a kernel's files, or a moved cache would be cold."""
    for group in (bundle.state / _TRITON).glob("*/__grp__*"):
        # Triton compiles a kernel again if it cannot use the list.
        with suppress(OSError, ValueError, LookupError, TypeError):
            listed = json.loads(group.read_bytes())["child_paths"]
            if (here := {name: str(group.with_name(name)) for name in listed}) != listed:
                write_atomic(group, json.dumps({"child_paths": here}).encode())
