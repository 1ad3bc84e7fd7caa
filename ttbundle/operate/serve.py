"""`ttbundle serve`: from a model, a spec or a bundle to its run.sh."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import is_bundle
from ttbundle.runtime.control import with_own_python
from ttbundle.runtime.packages.store import open_store


def serve(
    source: str,
    output: Path | None,
    wheels: Sequence[str],
    target: str | None,
    mesh: str | None,
    args: Sequence[str],
    environ: Mapping[str, str],
) -> None:
    """Draft and build as needed, and become the bundle's run.sh with `args`."""
    if "-o" in args:
        raise BadUsage(
            "serve passes short flags on to vLLM, which has no -o", "Name the folder with --output."
        )
    folder = Path(source)
    if not is_bundle(folder):
        from ttbundle.recipe.build import build
        from ttbundle.spec.draft import Choice, spec_to_serve

        loaded = spec_to_serve(source, Choice(target, mesh), environ)
        folder = build(loaded, output, open_store(environ), wheels).folder
    elif output or wheels or target or mesh:
        raise BadUsage(
            f"{source} is a bundle already, so --wheel, --output, --target and --mesh have nothing to build",
            "Give them with its spec or its model, or leave them out.",
        )
    os.execvpe("bash", ["bash", "--", str(folder / "run.sh"), *args], with_own_python(environ))
