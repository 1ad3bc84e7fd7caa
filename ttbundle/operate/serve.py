"""`serve` and `exec`: from a model, a spec or a bundle to its launcher."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote

from ttbundle.operate.names import locate, remember
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import is_bundle, open_bundle, state_of
from ttbundle.runtime.control import with_own_python
from ttbundle.runtime.launch.options import Options, parse_options
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise.execute import execute
from ttbundle.runtime.supervise.origin import origin_of, refuse_edited_spec
from ttbundle.runtime.targets import target_for
from ttbundle.spec.catalog import catalog


def serve(
    source: str,
    output: Path | None,
    wheels: Sequence[str],
    target: str | None,
    mesh: str | None,
    args: Sequence[str],
    environ: Mapping[str, str],
    *,
    reload: bool = False,
) -> int:
    """Draft and build as needed, and become the bundle's run.sh with `args`, or with `reload` run it."""
    if "-o" in args:
        raise BadUsage(
            "serve passes short flags on to vLLM, which has no -o", "Name the folder with --output."
        )
    action = parse_options(args, environ).action
    serves = action in ("serve", "detach")
    if reload and action != "serve":
        raise BadUsage(
            f"--reload serves in the foreground, and does not go with --{action}", "Give one of them."
        )
    # A name in the catalog always means the spec, as it does for `build`.
    folder, variables = (Path(source), {}) if source in catalog() else locate(source, environ)
    environ = {**environ, **variables}
    folder = bundle_from(source, folder, environ, output, wheels, target, mesh, serves=serves)
    if serves:
        remember(folder, environ, state_of(folder, environ))
    if reload:
        from ttbundle.operate.reload import serve_with_reload

        return serve_with_reload(folder, args, environ)
    return os.execvpe("bash", ["bash", "--", str(folder / "run.sh"), *args], with_own_python(environ))


def run_command(source: str, options: Options, environ: Mapping[str, str]) -> None:
    """Become `--exec`'s command, once the bundle is up to date with its source as for a start."""
    folder, variables = locate(source, environ)
    environ = with_own_python({**environ, **variables})
    if is_bundle(folder):
        folder = bundle_from(source, folder, environ)
    point_hints_at(bundle=folder)
    # This process plans the launch itself, which is quicker, and works for a launcher that has no --exec.
    execute(open_bundle(folder, environ), environ, options)


def bundle_from(
    source: str,
    folder: Path,
    environ: Mapping[str, str],
    output: Path | None = None,
    wheels: Sequence[str] = (),
    target: str | None = None,
    mesh: str | None = None,
    *,
    serves: bool = True,
) -> Path:
    """Return the bundle for a model, a spec or a bundle, drafted and built as needed.

    `source` is the word that was typed, and `folder` is where that leads if it names a bundle.
    """
    as_built = is_bundle(folder) and not (output or wheels or target or mesh)
    if serves and as_built and (spec := _newer_spec(source, folder, environ)):
        source, folder, output = str(spec), spec, folder
    if not is_bundle(folder):
        from ttbundle.recipe.build import build
        from ttbundle.spec.draft import Choice, spec_to_serve
        from ttbundle.spec.model import require_access
        from ttbundle.spec.resolve import hub_refs, profile_settings, to_profile

        loaded = spec_to_serve(source, Choice(target, mesh), environ)
        # A start fetches the weights only after the install, which takes minutes.
        is_first = serves and not loaded.in_catalog and not is_bundle(output or Path(loaded.spec.name))
        if is_first:
            profiles = [to_profile(loaded.spec, *each) for each in profile_settings(loaded.spec)]
            target_for(loaded.spec.target.kind).require_host(profiles, environ)
            for ref in hub_refs(loaded.spec):
                require_access(ref)
        folder = build(loaded, output, open_store(environ), wheels, online=is_first).folder
    elif output or wheels or target or mesh:
        raise BadUsage(
            f"{source} is a bundle already, so --wheel, --output, --target and --mesh have nothing to build",
            "Give them with its spec or its model, or leave them out.",
        )
    return folder


def _newer_spec(source: str, folder: Path, environ: Mapping[str, str]) -> Path | None:
    """Return the changed spec to rebuild a bundle from, if `source` is both its name and the bundle's."""
    root = folder.resolve()
    refuse_edited_spec(root)
    origin, namesake = origin_of(open_store(environ), root), Path(f"{source}.toml")
    if origin and origin.changed:
        if source == origin.spec.stem:
            return origin.spec
        run_sh = quote(str(root / "run.sh"))
        raise BadUsage(origin.warning.message, f"{origin.warning.hint} {run_sh} serves the last build.")
    if namesake.is_file() and not (origin and origin.spec.samefile(namesake)):
        say(f"Serving the folder {source} as it is. `ttbundle serve {quote(str(namesake))}` builds first.")
    return None
