"""`ttbundle serve`: from a spec or a bundle to its run.sh."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import is_bundle
from ttbundle.runtime.control import with_own_python
from ttbundle.runtime.packages.store import open_store


def serve(
    source: str, output: Path | None, wheels: Sequence[str], args: Sequence[str], environ: Mapping[str, str]
) -> None:
    if "-o" in args:
        raise BadUsage(
            "serve passes short flags on to vLLM, which has no -o", "Name the folder with --output."
        )
    folder = Path(source)
    if not is_bundle(folder):
        from ttbundle.recipe.build import build
        from ttbundle.spec.load import load_spec

        folder = build(load_spec(source), output, open_store(environ), wheels).folder
    elif output or wheels:
        raise BadUsage(
            f"{source} is a bundle already, so --wheel and --output have nothing to build",
            "Run `ttbundle build SPEC` with them first.",
        )
    os.execvpe("bash", ["bash", "--", str(folder / "run.sh"), *args], with_own_python(environ))
