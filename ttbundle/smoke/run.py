"""One run, from the first check to the marker."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure
from ttbundle.runtime.base.secrets import may_be_secret_variable
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.launch.options import parse_options, profile_in
from ttbundle.runtime.launch.plan import prepare_launch
from ttbundle.runtime.supervise.status import READY, Status, read_status
from ttbundle.smoke import agreement, folder, servers
from ttbundle.smoke.client import Client, Model, base_url
from ttbundle.smoke.commands import run_command
from ttbundle.smoke.entries import entries_of, why_skipped
from ttbundle.smoke.journal import Journal
from ttbundle.smoke.limits import Interrupted, interruptible
from ttbundle.smoke.prompts import measure_speed, run_prompt
from ttbundle.smoke.results import AGAINST, FAILED, PASSED, SKIPPED, SPEED, Outcome, Result, Run
from ttbundle.smoke.servers import OTHER_KEY, OtherBundle, Server
from ttbundle.smoke.watch import watch_page
from ttbundle.spec.schema import Smoke

_SHORTEST_SECRET = 8
_ITSELF = "--against names the server under test, which would agree with itself"
_ITSELF_HINT = "Name another bundle or server, such as the same weights on the CPU."


@dataclass(frozen=True)
class Request:
    bundle: Path
    tier: str
    url: str | None
    model: str | None
    port: int | None
    against: str | None
    min_agreement: float
    output: Path | None
    watch_port: int | None
    watch_host: str
    no_auth: bool
    serve_args: Sequence[str]


class Ending(NamedTuple):
    run: Run
    folder: Path
    exit_code: int


class _Reference(NamedTuple):
    name: str
    continuations: Sequence[agreement.Continuation]
    running: Client | None
    """Its server, unless that has been stopped again."""


def smoke(request: Request, environ: Mapping[str, str]) -> Ending:
    home = folder.folder_for(request.bundle, request.output, environ)
    keys = _secrets(environ)
    with folder.emptied(home), ExitStack() as page:
        journal, error, code = Journal(home, request.bundle.resolve().name, request.tier, keys), "", 1
        try:
            with interruptible():
                if request.watch_port is not None:
                    where = (request.watch_host, request.watch_port, request.no_auth)
                    page.enter_context(watch_page(*where, environ, journal))
                _test(request, environ, journal)
        except Interrupted as stop:
            error, code = f"interrupted by {signal.Signals(stop.number).name}", 128 + stop.number
        except (Failure, OSError) as cause:
            failure = as_failure(cause)
            error, code = str(failure), failure.exit_code
        run = journal.finish(error)
    return Ending(run, home, 0 if run.state == PASSED else code)


def _secrets(environ: Mapping[str, str]) -> list[str]:
    """A command may print its environment. A short value is a switch, as in USE_TOKEN=1."""
    return [
        value.strip()
        for name, value in environ.items()
        if name in (KEY, OTHER_KEY)
        or (may_be_secret_variable(name, value) and len(value) >= _SHORTEST_SECRET)
    ]


def _test(request: Request, environ: Mapping[str, str], journal: Journal) -> None:
    bundle = open_bundle(request.bundle, environ)
    journal.update(bundle=bundle.plan.name)
    entries = entries_of(bundle.plan)
    _check_usage(request, bundle, environ)
    if request.against is None and all(why_skipped(entry, request.tier) for entry in entries):
        raise Failure(f"nothing ran: no test is in the {request.tier} tier", "Add one, or give --tier full.")
    subject = _subject(request, bundle, environ, journal)
    reference = None if request.against is None else _reference(request, bundle, environ, journal)
    with subject as server:
        _describe(server, journal)
        for entry in entries:
            _run_entry(entry, request.tier, server, bundle, environ, journal)
        journal.test(SPEED, partial(measure_speed, server.model))
        if reference:
            journal.test(AGAINST, partial(_compare, reference, server, request.min_agreement))
        if server.status:
            _require_still_ready(bundle, server.status)
    if all(result.state == SKIPPED or result.name == SPEED for result in journal.run.results):
        raise Failure(
            "nothing ran: every test was skipped", "Add a test that fits this tier and these chips."
        )


def _require_still_ready(bundle: Bundle, before: Status) -> None:
    now = read_status(bundle.state, before.port)
    if now is None or now.started_at != before.started_at:
        raise Failure("the server ended during the tests, and another may have taken its port")
    if now.state != READY:
        raise Failure(f"the server ended during the tests: {now.detail or now.state}", now.hint)


def _check_usage(request: Request, bundle: Bundle, environ: Mapping[str, str]) -> None:
    if request.url is not None:
        if request.port or request.serve_args:
            raise BadUsage("--url starts nothing, so it takes no --port or run.sh arguments", "Drop them.")
        return
    if request.model:
        raise BadUsage("--model goes with --url", "A bundle's own server is asked for its model's id.")
    if request.serve_args:
        options = parse_options(request.serve_args, environ)
        if options.action != "serve":
            raise BadUsage("after --, smoke takes only run.sh's options for serving", "See ./run.sh --help.")
        # Now, and not once the reference has booted.
        prepare_launch(bundle, environ, options)
    elif request.against and Path(request.against).resolve() == bundle.root:
        raise BadUsage(_ITSELF, _ITSELF_HINT)


def _subject(
    request: Request, bundle: Bundle, environ: Mapping[str, str], journal: Journal
) -> AbstractContextManager[Server]:
    """A URL is checked at once. A bundle starts only when this is entered."""
    if request.url is None:
        return servers.bundle_server(bundle, request.port, request.serve_args, environ, journal)
    client = Client(base_url("--url", request.url), key_in(environ))
    profile = profile_in(environ)
    return nullcontext(servers.identify(bundle, client, request.model, profile, environ, journal))


def _reference(
    request: Request, bundle: Bundle, environ: Mapping[str, str], journal: Journal
) -> _Reference | None:
    """Taken first, and its server stopped again: the two may want the same chips or memory."""
    assert request.against is not None
    try:
        other = servers.other_of(request.against, bundle, environ)
        with _reference_server(other, journal) as server:
            name = f"{other.name} at {other.client.url}" if isinstance(other, Model) else request.against
            journal.enter(f"taking greedy tokens from {name}")
            continuations = agreement.generator(server.model)(agreement.PROMPTS, agreement.TOKENS)
        return _Reference(name, continuations, None if server.started_here else server.model.client)
    except BadUsage:
        raise
    except Failure as failure:
        # The bundle's own tests can still run.
        journal.add(Result(AGAINST, FAILED, detail=f"the reference failed: {failure}"))
        return None
    finally:
        journal.log = None


def _reference_server(other: OtherBundle | Model, journal: Journal) -> AbstractContextManager[Server]:
    if isinstance(other, Model):
        return nullcontext(Server(other))
    return servers.bundle_server(other.bundle, None, (), other.environ, journal)


def _compare(reference: _Reference, server: Server, least: float) -> Outcome:
    if reference.running and reference.running.addresses() & server.model.client.addresses():
        raise Failure(_ITSELF, _ITSELF_HINT)
    return agreement.compare(
        reference.continuations, agreement.generator(server.model), least, reference.name
    )


def _describe(server: Server, journal: Journal) -> None:
    status = server.status
    about = {
        "url": journal.clean(server.model.client.url),
        "model": journal.clean(server.model.name),
        "chips": server.chips,
        "started_by_smoke": server.started_here,
        **({"profile": status.profile} if status else {}),
    }
    journal.update(server=about, figures={"seconds_to_ready": status.seconds_to_ready if status else None})
    # One of these says when the mesh is a mock.
    for note in status.notes if status else ():
        journal.note(note)


def _run_entry(
    entry: Smoke, tier: str, server: Server, bundle: Bundle, environ: Mapping[str, str], journal: Journal
) -> None:
    if reason := why_skipped(entry, tier, server.chips):
        journal.add(Result(entry.name, SKIPPED, detail=reason))
    elif entry.command:
        journal.test(entry.name, partial(run_command, entry, server.model, bundle.root, environ))
    else:
        journal.test(entry.name, partial(run_prompt, entry, server.model))
