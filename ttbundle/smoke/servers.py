"""Getting a server to test, and making sure of what it serves."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from ttbundle.runtime import control
from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import Failure, shell_code
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.processes import identity
from ttbundle.runtime.bundle import PLAN, STATE_DIR, Bundle, open_bundle
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.engine.readiness import find_task
from ttbundle.runtime.engine.tasks import TASKS
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.supervise.display import phase_of
from ttbundle.runtime.supervise.status import RUN, STOPPING, Status
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.runtime.weights import locate
from ttbundle.smoke.client import LONGEST_ANSWER, Server, base_url, read_json, time_limit
from ttbundle.smoke.journal import Journal

OTHER_KEY = "TTBUNDLE_AGAINST_KEY"
_LIST_SECONDS = 30
_TASK_SECONDS = 600
# These were set for the bundle under test, and would make the reference wrong in the same way.
_NOT_FOR_THE_OTHER = (
    "TTBUNDLE_PROFILE",
    "TT_MODEL_WEIGHTS_REVISION",
    *(name for target in TARGETS.values() for name in (*target.setting_overrides, *target.cache_overrides)),
)


def _listing(server: Server) -> tuple[dict[str, int | None], str | None, str | None]:
    """Return each model's context by its id, and the weights and the mesh, which only a bundle tells."""
    with time_limit(_LIST_SECONDS, server.url), server.open("/v1/models", None) as response:
        models = read_json(response)["data"]
        contexts = {str(each["id"]): int(each.get("max_model_len") or 0) or None for each in models}
        return contexts, response.getheader("x-ttbundle-weights"), response.getheader("x-ttbundle-mesh")


def _names_of(bundle: Bundle) -> list[str]:
    served = [profile.serve.get("served_model_name") for profile in bundle.plan.profiles.values()]
    hub = bundle.plan.weights.hub
    return [name for name in (*served, bundle.plan.name, hub and hub.repo) if name]


def identify(
    bundle: Bundle, server: Server, profile: str, environ: Mapping[str, str], journal: Journal
) -> Server:
    """Fill in what a server says of the bundle's model, and refuse one that has another model."""
    (contexts, weights, mesh), settings = _listing(server), bundle.plan.profile(profile)
    if weights and weights != locate(bundle, settings, environ).weights_id:
        raise Failure(
            f"{server.url} serves other weights than those of {bundle.root}",
            "If the bundle has changed since that server started, stop the server and try again.",
        )
    wanted = [server.model] if server.model else [*_names_of(bundle), *(contexts if weights else ())]
    if not (found := [each for each in wanted if each in contexts]):
        raise Failure(
            f"{server.url} serves {', '.join(contexts) or 'no model'}, and not {wanted[0]}",
            "If that is this bundle's model under another id, give the id with --model.",
        )
    if not (weights or server.status):
        journal.note(f"{server.url} does not tell its weights: only the id {found[0]} was checked.")
    hardware = target_for(bundle.plan.kind).describe(replace(settings, mesh=mesh or settings.mesh))
    server = replace(server, model=found[0], context=contexts[found[0]], chips=hardware.devices)

    def post(route: str, fields: Mapping[str, Any]) -> tuple[int, bytes]:
        with time_limit(_TASK_SECONDS, server.url), server.open(route, fields, check=False) as response:
            return response.status, response.read(LONGEST_ANSWER)

    recorded = server.status and server.status.task
    return replace(server, task=TASKS[recorded] if recorded else find_task(post, bundle.plan.task))


@contextmanager
def bundle_server(
    bundle: Bundle, port: int | None, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> Iterator[Server]:
    """Yield the bundle's running server. With none, or with `args`, start one that ends with the block."""
    profile = parse_options(args, environ).profile
    live = [each for each in control.servers(bundle) if each.running and each.state != STOPPING]
    any_profile = not environ.get("TTBUNDLE_PROFILE")
    usable = [each for each in live if port in (None, each.port) and (any_profile or each.profile == profile)]
    started_here = bool(args) or not usable

    def watch(status: Status) -> None:
        phase = str(phase_of(status))
        journal.phase = f"{bundle.plan.name} is {phase[0].lower()}{phase[1:]}"

    with ExitStack() as stack:
        if started_here:
            status = stack.enter_context(
                _started(bundle, ["--port", str(port or 0), *args], environ, journal)
            )
        else:
            status = control.find(bundle, usable[0].port if len(usable) == 1 else None)
            journal.enter(f"using the server of {bundle.plan.name} on port {status.port}")
            journal.log = Path(status.log)
        status = control.wait_until_ready(bundle, status.port, watch)
        if not started_here:
            _require_current(bundle, status, environ)
        key = key_in(environ) if status.needs_key else ""
        server = Server(status.url, key, status=status, started_here=started_here, model=status.model)
        yield identify(bundle, server, status.profile, environ, journal)


@contextmanager
def _started(
    bundle: Bundle, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> Iterator[Status]:
    """Start a server as a child, which the kernel asks to stop even if this process is killed."""
    journal.enter(f"starting {bundle.plan.name}")
    command = ["bash", str(bundle.root / "run.sh"), *args]
    env = control.with_own_python(environ) | {"TT_MODEL_PRINT": "", "NOTIFY_SOCKET": ""}
    log = journal.new_log()  # Unlike the server's own, this one also gets what an install says.
    streams = {"stdin": DEVNULL, "stdout": log, "stderr": log}
    with programs.start(command, signal.SIGTERM, env=env, start_new_session=True, **streams) as launcher:
        try:
            process = identity(launcher.pid)
            while True:
                code = launcher.poll()
                if found := [each for each in control.servers(bundle) if each.process == process]:
                    break
                if code is not None:
                    raise Failure("\n".join(["it did not start:", *journal.now().log]), "", shell_code(code))
                time.sleep(0.05)
            yield found[0]
        finally:
            journal.enter(f"stopping {bundle.plan.name}")
            while launcher.poll() is None:
                launcher.terminate()
                time.sleep(0.1)


def _require_current(bundle: Bundle, status: Status, environ: Mapping[str, str]) -> None:
    """Refuse a server that is older than its bundle, as it goes on running what it started with."""
    for name in read_recipe_files(bundle.root):
        if name == PLAN or name.startswith("vllm_models/"):
            times = (bundle.root / name).stat()
            # An archive can bring an mtime from the future, and a new link moves the ctime.
            if min(times.st_mtime, times.st_ctime) > status.started_at:
                raise _outdated(status, f"{name} has changed")
    now = open_bundle(bundle.root, environ)  # The start may have installed it, and pinned its lock.
    if now.python.exists() and not now.installed:
        raise _outdated(status, "the packages have changed")


def _outdated(status: Status, change: str) -> Failure:
    return Failure(
        f"{change} since the server on port {status.port} started",
        f"Stop it and try again. To test it as it is, give --url {status.url}",
    )


def reference_server(
    other: str, bundle: Bundle, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> AbstractContextManager[Server]:
    """Return the server that `--against` names. `args` are the run.sh arguments of the bundle under test."""
    if not Path(other).is_dir() and ":" in other:
        server = Server(base_url("--against", other), key_in(environ, OTHER_KEY), OTHER_KEY)
        contexts = _listing(server)[0]
        # vLLM lists its one model first, before its other ids and its adapters.
        if not (found := [name for name in (*_names_of(bundle), *contexts) if name in contexts]):
            raise Failure(f"{server.url} serves no model", "Check the address.")
        return nullcontext(replace(server, model=found[0]))
    env = {name: value for name, value in environ.items() if name not in _NOT_FOR_THE_OTHER}
    if key := key_in(environ, OTHER_KEY):
        env[KEY] = key
    reference = open_bundle(Path(other), env)
    if reference.root != bundle.root and reference.state == bundle.state:
        # In one state, the two would take turns to replace each other's weights.
        env[STATE_DIR] = str(bundle.state / RUN / f"against-{digest_of(str(reference.root))[:12]}")
        reference = open_bundle(reference.root, env)
    # A target's own options, such as --mock-mesh, say what hardware there is. That is the same for both.
    given, takes = parse_options(args, environ).target, target_for(reference.plan.kind).options
    same = [word for each in takes if each.flag in given for word in (each.flag, given[each.flag]) if word]
    return bundle_server(reference, None, same, env, journal)
