"""vLLM's notes on each model class, as a part of the bundle. They spare a first start one process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Incoming, Listing, Part, Report, below

_FOLDER = ".cache/vllm/modelinfos"


class ModelInfo(Part):
    """vLLM checks these files itself, and writes them again if they are stale."""

    name = "model information"

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        for folder in (bundle.root / _FOLDER, bundle.state / _FOLDER):
            yield Listing.of(_FOLDER, folder, {path.name: "" for path in folder.glob("[!.]*.json")})

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        paths = (f"{_FOLDER}/{name}" for name in below(_FOLDER, digests))
        return nullcontext({path: None if os.path.lexists(root / path) else () for path in paths})
