"""One smoke run, from checking its options to writing its results."""

import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ttbundle.operate.names import find_bundle
from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure
from ttbundle.runtime.base.secrets import may_be_secret_variable
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.bundle.plan import profile_in
from ttbundle.runtime.engine.exposure import KEY, key_in
from ttbundle.runtime.launch.options import parse_options
from ttbundle.runtime.launch.plan import prepare_launch
from ttbundle.runtime.supervise import protocol
from ttbundle.runtime.supervise.status import READY, Status, read_status
from ttbundle.smoke import agreement, checks, servers
from ttbundle.smoke.journal import Journal, emptied, folder_for
from ttbundle.smoke.results import AGAINST, PASSED, SKIPPED, SPEED, Result
from ttbundle.smoke.servers import Server, base_url
from ttbundle.smoke.watch import watch_page

_SWITCH = r"(?i)\d{0,3}|true|false|yes|no|on|off|none"
_ITSELF = BadUsage(
    "--against names the server under test, which would agree with itself",
    "Name another bundle or server, such as the same weights on the CPU.",
)


class SmokeOptions(NamedTuple):
    """The options of `ttbundle smoke`."""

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


class _Interrupted(BaseException):
    """Raised on a stop signal, with the signal's number as its argument."""


def smoke(request: SmokeOptions, environ: Mapping[str, str]) -> tuple[Journal, int]:
    """Run a bundle's smoke tests and store the results. Return their journal, and the exit code."""
    folder = folder_for(request.bundle, request.output, environ)
    journal = Journal(folder, request.bundle.resolve().name, request.tier, _secrets(environ))
    error, code = "", 1
    with emptied(folder), ExitStack() as page:
        try:
            with journal.showing_progress(), _interruptible():
                if request.watch_port is not None:
                    where = (request.watch_host, request.watch_port, request.no_auth)
                    page.enter_context(watch_page(*where, environ, journal))
                _test(request, environ, journal)
        except _Interrupted as stop:
            error, code = f"interrupted by {signal.Signals(stop.args[0]).name}", 128 + stop.args[0]
        except (Failure, OSError) as cause:
            error, code = str(as_failure(cause)), as_failure(cause).exit_code
        journal.finish(error)
    return journal, 0 if journal.run.state == PASSED else code


@contextmanager
def _interruptible() -> Iterator[None]:
    def interrupt(number: int) -> None:
        raise _Interrupted(number)

    before = {number: signal.getsignal(number) for number in protocol.STOP_SIGNALS}
    protocol.on_stop(interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _secrets(environ: Mapping[str, str]) -> list[str]:
    """List the secrets to mask, as a command may print its environment. Values like 1 or "on" are skipped."""
    return [
        value.strip()
        for name, value in environ.items()
        if name in (KEY, servers.OTHER_KEY)
        or (may_be_secret_variable(name, value) and not re.fullmatch(_SWITCH, value.strip()))
    ]


def _test(request: SmokeOptions, environ: Mapping[str, str], journal: Journal) -> None:
    bundle = open_bundle(request.bundle, environ)
    journal.update(bundle=bundle.plan.name)
    entries = checks.entries_of(bundle.plan)
    _check_usage(request, bundle, environ)
    against = request.against
    all_skipped = entries and all(checks.why_skipped(entry, request.tier) for entry in entries)
    if all_skipped and against is None:
        raise Failure(f"nothing ran: no test is in the {request.tier} tier", "Add one, or give --tier full.")
    subject = _subject(request, bundle, environ, journal)
    compare = None if against is None else _comparison(against, request, bundle, environ, journal)
    with subject as server:
        _describe(server, journal)
        if not entries and server.task.generates:
            entries = checks.default_entries(bundle.plan, server)
        for entry in entries:
            if reason := checks.why_skipped(entry, request.tier, server.chips):
                journal.add(Result(entry.name, SKIPPED, detail=reason))
            elif entry.command:
                journal.test(entry.name, checks.run_command, entry, server, bundle.root, environ)
            else:
                journal.test(entry.name, checks.run_prompt, entry, server)
        if server.task.generates:
            journal.test(SPEED, checks.measure_speed, server)
        elif not entries:
            journal.test(server.task.name, checks.check_task, server)
        if compare:
            journal.test(AGAINST, compare, server)
        if server.status:
            _require_still_ready(bundle, server.status)
    if all(result.state == SKIPPED or result.name == SPEED for result in journal.run.results):
        raise Failure("nothing ran: every test was skipped", "Add one that fits this tier and these chips.")


def _require_still_ready(bundle: Bundle, before: Status) -> None:
    now = read_status(bundle.state, before.port)
    if now is None or now.started_at != before.started_at:
        raise Failure("the server ended during the tests, and another may have taken its port")
    if now.state != READY:
        raise Failure(f"the server ended during the tests: {now.detail or now.state}", now.hint)


def _check_usage(request: SmokeOptions, bundle: Bundle, environ: Mapping[str, str]) -> None:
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
        prepare_launch(bundle, environ, options)  # Find bad options before the reference server boots.
    elif request.against and find_bundle(request.against, environ)[0].resolve() == bundle.root:
        raise _ITSELF


def _subject(
    request: SmokeOptions, bundle: Bundle, environ: Mapping[str, str], journal: Journal
) -> AbstractContextManager[Server]:
    """Return a context for the server under test. A URL is checked now, and a bundle starts on entry."""
    if request.url is None:
        return servers.bundle_server(bundle, request.port, request.serve_args, environ, journal)
    server = Server(base_url("--url", request.url), key_in(environ), model=request.model or "")
    return nullcontext(servers.identify(bundle, server, profile_in(environ), environ, journal))


def _comparison(
    name: str, request: SmokeOptions, bundle: Bundle, environ: Mapping[str, str], journal: Journal
) -> Callable[[Server], Result]:
    """Collect the reference's tokens, and return the test that compares a server with them.

    A reference that is started here is also stopped here, since the server under test may need its chips.
    """
    try:
        with servers.reference_server(name, bundle, request.serve_args, environ, journal) as other:
            name = name if other.status else f"{other.model} at {other.url}"
            journal.enter(f"taking greedy tokens from {name}")
            reference = agreement.continue_on(other, agreement.PROMPTS, agreement.TOKENS)
    except Failure as failure:
        raise Failure(f"the reference failed: {failure.message}", failure.hint, failure.exit_code) from None
    journal.log = None

    def compare(server: Server) -> Result:
        if not other.started_here and other.addresses() & server.addresses():
            raise _ITSELF
        generate = partial(agreement.continue_on, server)
        return agreement.compare(reference, generate, request.min_agreement, name)

    return compare


def _describe(server: Server, journal: Journal) -> None:
    status = server.status
    about = {
        "url": journal.clean(server.url),
        "model": journal.clean(server.model),
        "task": server.task.name,
        "chips": server.chips,
        "started_by_smoke": server.started_here,
        **({"profile": status.profile} if status else {}),
    }
    journal.update(server=about, figures={"seconds_to_ready": status.seconds_to_ready if status else None})
    for note in status.notes if status else ():  # One of these says when the mesh is a mock.
        journal.note(note)
