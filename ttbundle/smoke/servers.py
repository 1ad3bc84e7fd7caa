"""Getting a server to test, and making sure of what it serves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ttbundle.runtime import control
from ttbundle.runtime.base.console import Progress
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle import PLAN, Bundle, open_bundle
from ttbundle.runtime.bundle.recipe_files import read_recipe_files
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.supervise.display import progress_line
from ttbundle.runtime.supervise.status import RUN, STOPPING, Status
from ttbundle.runtime.targets import TARGETS, target_for
from ttbundle.runtime.weights import locate
from ttbundle.smoke.client import Client, Model, base_url, read_json
from ttbundle.smoke.journal import Journal
from ttbundle.smoke.limits import time_limit
from ttbundle.smoke.owner import owned_server

OTHER_KEY = "TTBUNDLE_AGAINST_KEY"
_LIST_SECONDS = 30
# These were set for the bundle under test, and would make the reference wrong in the same way.
_NOT_FOR_THE_OTHER = (
    "TTBUNDLE_PROFILE",
    "TT_MODEL_WEIGHTS_REVISION",
    *(name for target in TARGETS.values() for name in (*target.setting_overrides, *target.cache_overrides)),
)


@dataclass(frozen=True)
class Listing:
    """What a server says of itself. Only a bundle's server tells its weights and its mesh."""

    contexts: Mapping[str, int | None]
    """Each model's id, with its longest sequence."""
    weights: str | None
    mesh: str | None


@dataclass(frozen=True)
class Server:
    model: Model
    chips: int = 0
    status: Status | None = None
    started_here: bool = False


def _listing(client: Client) -> Listing:
    with time_limit(_LIST_SECONDS, client.url), client.open("/v1/models") as response:
        contexts = {
            str(each["id"]): int(each.get("max_model_len") or 0) or None
            for each in read_json(response)["data"]
        }
        return Listing(contexts, *map(response.getheader, ("x-ttbundle-weights", "x-ttbundle-mesh")))


def _names_of(bundle: Bundle) -> list[str]:
    served = [profile.serve.get("served_model_name") for profile in bundle.plan.profiles.values()]
    hub = bundle.plan.weights.hub
    return [name for name in (*served, bundle.plan.name, hub and hub.repo) if name]


def identify(
    bundle: Bundle,
    client: Client,
    name: str | None,
    profile: str,
    environ: Mapping[str, str],
    journal: Journal,
) -> Server:
    """The bundle's model on that server, or a failure if the server has another."""
    listing, settings = _listing(client), bundle.plan.profile(profile)
    if listing.weights and listing.weights != locate(bundle, settings, environ).weights_id:
        raise Failure(
            f"{client.url} serves other weights than those of {bundle.root}",
            "If the bundle has changed since that server started, stop the server and try again.",
        )
    wanted = [name] if name else [*_names_of(bundle), *(listing.contexts if listing.weights else ())]
    if not (found := [each for each in wanted if each in listing.contexts]):
        raise Failure(
            f"{client.url} serves {', '.join(listing.contexts) or 'no model'}, and not {wanted[0]}",
            "If that is this bundle's model under another id, give the id with --model.",
        )
    if not (listing.weights or client.local):
        journal.note(f"{client.url} does not tell its weights: only the id {found[0]} was checked.")
    hardware = target_for(bundle.plan.kind).describe(replace(settings, mesh=listing.mesh or settings.mesh))
    return Server(Model(client, found[0], listing.contexts[found[0]]), hardware.devices)


@contextmanager
def bundle_server(
    bundle: Bundle, port: int | None, args: Sequence[str], environ: Mapping[str, str], journal: Journal
) -> Iterator[Server]:
    """The one that is running, which is left so. With none, or with `args`, one for the while."""
    profile = parse_options(args, environ).profile
    live = [each for each in control.servers(bundle) if each.running and each.state != STOPPING]
    any_profile = not environ.get("TTBUNDLE_PROFILE")
    usable = [each for each in live if port in (None, each.port) and (any_profile or each.profile == profile)]
    started_here = bool(args) or not usable
    with ExitStack() as stack:
        if started_here:
            journal.enter(f"starting {bundle.plan.name}")
            status = stack.enter_context(owned_server(bundle, ["--port", str(port or 0), *args], environ))
            stack.callback(journal.enter, f"stopping {bundle.plan.name}")
        else:
            status = control.find(bundle, usable[0].port if len(usable) == 1 else None)
            journal.enter(f"using the server of {bundle.plan.name} on port {status.port}")
        journal.log = Path(status.log)
        status = _when_ready(bundle, status.port, journal)
        if not started_here:
            _require_current(bundle, status, environ)
        client = Client(status.url, key_in(environ) if status.needs_key else "", local=True)
        server = identify(bundle, client, status.model, status.profile, environ, journal)
        yield replace(server, status=status, started_here=started_here)


def _require_current(bundle: Bundle, status: Status, environ: Mapping[str, str]) -> None:
    """A server goes on running the code and the settings that it started with."""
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


def _when_ready(bundle: Bundle, port: int, journal: Journal) -> Status:
    progress = Progress()

    def watch(status: Status) -> None:
        journal.phase = f"{bundle.plan.name} is {progress_line(status, ())}"
        progress.show(journal.clean(progress_line(status, control.log_tail(status, 1))))

    return control.wait_until_ready(bundle, port, watch)


@dataclass(frozen=True)
class OtherBundle:
    bundle: Bundle
    environ: Mapping[str, str]


def other_of(text: str, bundle: Bundle, environ: Mapping[str, str]) -> OtherBundle | Model:
    """What `--against` names."""
    if Path(text).is_dir() or ":" not in text:
        kept = {name: value for name, value in environ.items() if name not in _NOT_FOR_THE_OTHER}
        if environ.get("TTBUNDLE_STATE_DIR") and (root := Path(text).resolve()) != bundle.root:
            # In one state, each would take the other's server and weights for its own.
            kept["TTBUNDLE_STATE_DIR"] = str(bundle.state / RUN / f"against-{digest_of(str(root))[:12]}")
        if key := key_in(environ, OTHER_KEY):
            kept[KEY] = key
        return OtherBundle(open_bundle(Path(text), kept), kept)
    client = Client(base_url("--against", text), key_in(environ, OTHER_KEY), OTHER_KEY)
    contexts = _listing(client).contexts
    # vLLM lists its one model first, before its other ids and its adapters.
    for name in (*_names_of(bundle), *contexts):
        if name in contexts:
            return Model(client, name, contexts[name])
    raise Failure(f"{client.url} serves no model", "Check the address.")
