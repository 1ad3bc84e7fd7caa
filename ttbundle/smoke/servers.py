"""Getting a server to test, and making sure of what it serves."""

import re
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import DEVNULL
from typing import Any
from urllib.parse import urlsplit

from ttbundle.operate import names
from ttbundle.runtime import control
from ttbundle.runtime.base import programs
from ttbundle.runtime.base.errors import BadUsage, Failure, shell_code
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.processes import identity
from ttbundle.runtime.bundle import ADAPTERS, PLAN, STATE_DIR, Bundle, open_bundle
from ttbundle.runtime.bundle.plan import PROFILE
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.engine.client import Client
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.engine.tasks import TASKS
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.supervise.display import phase_of
from ttbundle.runtime.supervise.snapshot import version_in
from ttbundle.runtime.supervise.status import RUN, STOPPING, Status
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.runtime.weights import locate
from ttbundle.runtime.weights.folders import REVISION
from ttbundle.smoke.journal import Journal

GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1}
"""Greedy sampling. The penalty is explicit, since the model's own config could otherwise add one."""
OTHER_KEY = "TTBUNDLE_AGAINST_KEY"
_LIST_SECONDS = 30
_TASK_SECONDS = 600
# The reference does not inherit these overrides, which could make it wrong in the same way as the bundle.
_NOT_FOR_THE_OTHER = (
    PROFILE,
    REVISION,
    *(name for target in TARGETS.values() for name in (*target.setting_overrides, *target.cache_overrides)),
)


@dataclass(frozen=True)
class Server(Client):
    """A server under test, or its reference."""

    status: Status | None = None
    """Its status record, if it is a bundle's server on this host."""
    started_here: bool = False
    context: int | None = None
    chips: int = 0

    def addresses(self) -> set[object]:
        """Return its resolved addresses, to tell whether two different URLs name the same server."""
        parts = urlsplit(self.url)
        try:
            found = socket.getaddrinfo(parts.hostname, parts.port or parts.scheme)
        except OSError:
            return {self.url}
        return {(each[4], parts.path) for each in found}

    def room_for(self, tokens: int) -> int:
        """Return `tokens`, capped at half of the model's context."""
        return min(tokens, self.context // 2) if self.context else tokens


def base_url(flag: str, text: str) -> str:
    """Normalise a pasted URL to the part before /v1. Errors omit the URL, which may contain a secret."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = parts.scheme in ("http", "https") and parts.port != 0
        usable = usable and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch("[!-~]+", parts.geturl()):
        raise BadUsage(f"{flag} is not the address of a server", "Give one such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query:
        raise BadUsage(f"{flag} takes no login or query, which `ps` shows", "Put a key in the environment.")
    return f"{parts.scheme}://{parts.netloc}{(parts.path + '/').partition('/v1/')[0].rstrip('/')}"


@contextmanager
def time_limit(seconds: float, what: str = "it") -> Iterator[None]:
    """Time the block out by SIGALRM, since a socket timeout stops neither a slow stream nor a slow regex."""

    def expire(*_: object) -> None:
        raise Failure(f"{what} timed out after {seconds:g} s")

    before = signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _names_of(bundle: Bundle) -> list[str]:
    served = [profile.serve.get("served_model_name") for profile in bundle.plan.profiles.values()]
    hub = bundle.plan.weights.hub
    return [name for name in (*served, bundle.plan.name, hub and hub.repo) if name]


def identify(
    bundle: Bundle, server: Server, profile: str, environ: Mapping[str, str], journal: Journal
) -> Server:
    """Fill in a server's model id, context, chips and task. Refuse one that serves another model."""
    with time_limit(_LIST_SECONDS, server.url):
        contexts, weights, mesh = server.served_models()
    settings = bundle.plan.profile(profile)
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
    recorded = server.status and server.status.task
    with time_limit(_TASK_SECONDS, server.url):
        return replace(server, task=TASKS[recorded] if recorded else server.find_task(bundle.plan.task))


@contextmanager
def bundle_server(
    bundle: Bundle, port: int | None, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> Iterator[Server]:
    """Yield the bundle's running server. With none, or with `args`, start one that ends with the block."""
    profile = parse_options(args, environ).profile
    live = [each for each in control.servers(bundle) if each.running and each.state != STOPPING]
    any_profile = not environ.get(PROFILE)
    usable = [each for each in live if port in (None, each.port) and (any_profile or each.profile == profile)]
    started_here = bool(args) or not usable

    def watch(status: Status) -> None:
        phase = str(phase_of(status))
        journal.phase = f"{bundle.plan.name} is {phase[0].lower()}{phase[1:]}"

    with ExitStack() as stack:
        if started_here:
            args = ["--port", str(port or 0), *args]
            status = stack.enter_context(_started(bundle, args, environ, journal))
        else:
            status = control.find(bundle, usable[0].port if len(usable) == 1 else None)
            journal.enter(f"using the server of {bundle.plan.name} on port {status.port}")
            journal.log = Path(status.log)
        status = control.wait_until_ready(bundle, status.port, watch)
        if status.rolled_back_from == version_in(bundle.root):
            raise Failure(
                f"the server on port {status.port} was rolled back from what {bundle.root} contains",
                "Restart it, or stop it and give no --port, to test what the folder contains.",
            )
        # Reopen the bundle, since the server's start may have installed it and updated bundle.lock.
        if not started_here and _is_outdated(status, open_bundle(bundle.root, environ)):
            raise Failure(
                f"{bundle.root} has changed since the server on port {status.port} started",
                f"Restart it or stop it, and try again. To test it as it is, give --url {status.url}",
            )
        key = key_in(environ) if status.needs_key else ""
        server = Server(
            status.url, key, KEY, status.model, log=status.log, status=status, started_here=started_here
        )
        yield identify(bundle, server, status.profile, environ, journal)


@contextmanager
def _started(
    bundle: Bundle, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> Iterator[Status]:
    """Start a server as a child, which the kernel asks to stop even if this process is killed."""
    journal.enter(f"starting {bundle.plan.name}")
    command = ["bash", str(bundle.root / "run.sh"), *args]
    env = control.with_own_python(environ) | {"TT_MODEL_PRINT": "", "NOTIFY_SOCKET": ""}
    log = journal.new_log()  # Unlike the server's own log, this also captures the install's output.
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


def _is_outdated(status: Status, bundle: Bundle) -> bool:
    """Tell whether a server runs other code, settings or packages than its bundle now has."""
    if status.version:
        return status.version != version_in(bundle.root)
    # An older launcher records no version, so fall back to comparing file times with its start.
    files = (name for name in read_recipe_files(bundle.root) if name.startswith((PLAN, f"{ADAPTERS}/")))
    times = ((bundle.root / name).stat() for name in files)
    # Take the earlier time: an archive can bring a future mtime, and a new hard link updates the ctime.
    edited = any(min(each.st_mtime, each.st_ctime) > status.started_at for each in times)
    return edited or (bundle.python.exists() and not bundle.installed)


def reference_server(
    other: str, bundle: Bundle, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> AbstractContextManager[Server]:
    """Return the server that `--against` names. `args` are the run.sh arguments of the bundle under test."""
    if not Path(other).is_dir() and ":" in other:
        server = Server(base_url("--against", other), key_in(environ, OTHER_KEY), OTHER_KEY)
        with time_limit(_LIST_SECONDS, server.url):
            contexts = server.served_models().contexts
        # vLLM lists its one model first, before its other ids and its adapters.
        if not (found := [name for name in (*_names_of(bundle), *contexts) if name in contexts]):
            raise Failure(f"{server.url} serves no model", "Check the address.")
        return nullcontext(replace(server, model=found[0]))
    folder, found_with = names.find_bundle(other, environ)
    env = {name: value for name, value in found_with.items() if name not in _NOT_FOR_THE_OTHER}
    if key := key_in(environ, OTHER_KEY):
        env[KEY] = key
    reference = open_bundle(folder, env)
    if reference.root != bundle.root and reference.state == bundle.state:
        # With a shared state folder, the two bundles would keep replacing each other's weights.
        env[STATE_DIR] = str(bundle.state / RUN / f"against-{digest_of(str(reference.root))[:12]}")
        reference = open_bundle(reference.root, env)
    # Pass on the target's options, such as --mock-mesh, since both servers have the same hardware.
    given, takes = parse_options(args, environ).target, target_for(reference.plan.kind).options
    same = [word for each in takes if each.flag in given for word in (each.flag, given[each.flag]) if word]
    return bundle_server(reference, None, same, env, journal)
