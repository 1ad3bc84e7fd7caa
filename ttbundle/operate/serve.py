"""From a model, a spec or a bundle to its launcher, or to its running server."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, NamedTuple

from ttbundle.operate.names import find_bundle, remember, use_bundle
from ttbundle.runtime import control
from ttbundle.runtime.base.console import VERBOSE, say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import Bundle, is_bundle, open_bundle, state_of
from ttbundle.runtime.engine.exposure import key_in
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.supervise.execute import execute
from ttbundle.runtime.supervise.origin import origin_of, refuse_edited_spec
from ttbundle.runtime.supervise.status import Status
from ttbundle.runtime.targets import target_for
from ttbundle.spec.catalog import catalog

if TYPE_CHECKING:
    from ttbundle.runtime.engine.client import Client


class ToServe(NamedTuple):
    """The word that names a model, a spec or a bundle, and the options for building it."""

    word: str
    output: Path | None = None
    wheels: Sequence[str] = ()
    target: str | None = None
    mesh: str | None = None


def serve(source: ToServe, args: Sequence[str], environ: Mapping[str, str], *, reload: bool) -> int:
    """Draft and build as needed, then exec the bundle's run.sh. With `reload`, run it as a child instead."""
    options = parse_options(args, environ)
    if "-o" in options.vllm_args:
        raise BadUsage("serve gives short flags to vLLM, which has no -o", "Name the folder with --output.")
    action = options.action
    serves = action in ("serve", "detach")
    if reload and action != "serve":
        raise BadUsage(f"--reload serves in the foreground, so not with --{action}", "Give one of them.")
    # A name in the catalog never means a bundle in another directory.
    folder, environ = (
        (Path(source.word), environ) if source.word in catalog() else find_bundle(source.word, environ)
    )
    folder = _bundle_from(source, folder, environ, serves=serves)
    if serves:
        remember(folder, environ, state_of(folder, environ))
    if reload:
        from ttbundle.operate.reload import serve_with_reload

        return serve_with_reload(folder, args, environ)
    return os.execvpe("bash", ["bash", "--", str(folder / "run.sh"), *args], control.with_own_python(environ))


def exec_command(word: str, args: Sequence[str]) -> None:
    """Rebuild if needed, then exec the command at the end of `args`. Return only if `args` ask for help."""
    options = parse_options(["--exec", *args], os.environ)
    if options.verbose:
        os.environ[VERBOSE] = "1"
    if options.action != "help":
        if is_bundle(folder := use_bundle(word)):
            _bundle_from(ToServe(word), folder, os.environ)
        # Planning the launch here is quicker than run.sh, and works for old launchers that lack --exec.
        execute(open_bundle(folder, os.environ), control.with_own_python(os.environ), options)


def connect(word: str, port: int | None, environ: Mapping[str, str]) -> tuple[Bundle, Status, Client]:
    """Wait for the server of a bundle, a spec or a model. If it has none, start one, and leave it running."""
    from ttbundle.runtime.engine.client import Client
    from ttbundle.runtime.engine.tasks import TASKS
    from ttbundle.runtime.supervise.display import watch_start

    def is_served(folder: Path) -> bool:
        return any(status.running for status in control.servers(open_bundle(folder, environ), port))

    folder, environ = find_bundle(word, environ)
    key = key_in(environ)
    if not (is_bundle(folder) and is_served(folder)):
        folder = _bundle_from(ToServe(word), folder, environ)
    point_hints_at(bundle=folder)
    bundle = open_bundle(folder, environ)
    if not is_served(folder):
        port = control.start(bundle, ["--port", str(port or 0)], environ).port
        remember(bundle.root, environ, bundle.state)
        say(f"Starting {bundle.plan.name} on port {port}. It runs until `ttbundle stop {bundle.plan.name}`.")
    status = watch_start(bundle, control.find(bundle, port).port)
    client = Client(status.url, key if status.needs_key else "", model=status.model, log=status.log)
    task = TASKS.get(status.task or "") or client.find_task(None)
    # Reopen the bundle, since the start may have installed it and updated bundle.lock.
    return open_bundle(folder, environ), status, replace(client, task=task)


def _bundle_from(source: ToServe, folder: Path, environ: Mapping[str, str], *, serves: bool = True) -> Path:
    """Return the source's bundle, drafted and built as needed. `folder` is what its word resolved to."""
    word = source.word
    if not is_bundle(folder):
        return _build(source, environ, serves)
    if source != ToServe(word):
        raise BadUsage(
            f"{word} is a bundle already, so --wheel, --output, --target and --mesh build nothing",
            "Give them with its spec or its model, or leave them out.",
        )
    if not serves:
        return folder
    root, namesake = folder.resolve(), Path(f"{word}.toml")
    refuse_edited_spec(root)
    origin = origin_of(open_store(environ), root)
    if origin and origin.changed:
        if word == origin.spec.stem:  # The word also names the spec, so rebuild from that.
            return _build(ToServe(str(origin.spec), folder), environ, serves)
        run_sh = quote(str(root / "run.sh"))
        raise BadUsage(origin.warning.message, f"{origin.warning.hint} {run_sh} serves the last build.")
    if namesake.is_file() and not (origin and origin.spec.samefile(namesake)):
        say(f"Serving the folder {word} as it is. `ttbundle serve {quote(str(namesake))}` builds first.")
    return folder


def _build(source: ToServe, environ: Mapping[str, str], serves: bool) -> Path:
    from ttbundle.recipe.build import build
    from ttbundle.spec.draft import Choice, spec_to_serve
    from ttbundle.spec.model import require_access
    from ttbundle.spec.resolve import hub_refs, profile_settings, to_profile

    loaded = spec_to_serve(source.word, Choice(source.target, source.mesh), environ)
    # Check the host and Hub access before a first build, or they would fail only after minutes of installing.
    is_first = serves and not loaded.in_catalog and not is_bundle(source.output or Path(loaded.spec.name))
    if is_first:
        profiles = [to_profile(loaded.spec, *each) for each in profile_settings(loaded.spec)]
        named = loaded.spec.packages
        stock = not (named.vllm or named.torch or named.requirements or named.wheels or source.wheels)
        target_for(loaded.spec.target.kind).require_host(profiles, environ, stock=stock)
        for ref in hub_refs(loaded.spec):
            require_access(ref)
    return build(loaded, source.output, open_store(environ), source.wheels, online=is_first).folder
