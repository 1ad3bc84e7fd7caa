"""Requests to the Hub, through huggingface_hub (1.x or 2.x, imported on first use).

This module adds what that library lacks: retries after an outage, a timeout for stalled requests,
and plain error messages.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hub import HubFile, HubRef, is_commit
from ttbundle.runtime.base.secrets import redact

T = TypeVar("T")
_ANSWER_SECONDS = 15
_WAITS = (1, 2, 4)
_LONGEST_WAIT = 600
_LOGIN = "log in with `hf auth login`, or set HF_TOKEN"


class NotOnHub(Failure):
    """The repo, revision or file does not exist, as far as this login can see."""


class _Transient(NeedsNetwork):
    """A transient failure (an outage or a rate limit). `retry_after` is the Hub's delay, in seconds."""

    retry_after = 0


class _Stalled(TimeoutError):
    """A download has stalled. This is retried, unlike a timeout from a Hub that never answers."""


def endpoint() -> str:
    """Return the Hub's address without a mirror's password, as messages end up in logs."""
    from huggingface_hub import constants

    return re.sub(r"//[^/]*@", "//", str(constants.ENDPOINT))


def repo_info(ref: HubRef, *, retry: bool = True) -> dict[str, Any]:
    """Return what the Hub says of a revision, such as its `sha`, `private`, `tags` and `cardData`."""

    def request() -> dict[str, Any]:
        info = library().model_info(ref.repo, revision=ref.revision)
        if not is_commit(info.sha):
            raise ValueError(info.sha)
        return {**vars(info), "cardData": info.card_data.to_dict() if info.card_data else {}}

    return retried(ref, lambda: watched(request, _ANSWER_SECONDS), retry)


def resolve_commit(ref: HubRef) -> str:
    """Return the commit that a branch or tag names now."""
    return ref.revision if is_commit(ref.revision) else str(repo_info(ref)["sha"])


def list_files(ref: HubRef, folder: str = "", *, retry: bool = True) -> list[HubFile]:
    """List every file below `folder`, by its path from the repo's root."""

    def request() -> list[HubFile]:
        rows = library().list_repo_tree(ref.repo, folder.strip("/"), recursive=True, revision=ref.revision)
        return [
            HubFile(row.path, int(row.size), row.lfs.sha256 if row.lfs else None, row.blob_id)
            for row in rows
            if isinstance(row, library().hf_api.RepoFile)
        ]

    repo_info(ref, retry=retry)  # Fail fast: a listing is slow to give up on an unreachable Hub.
    files = retried(ref, lambda: watched(request), retry)
    if strays := [file.path for file in files if not stays_inside(file.path)]:
        raise Failure(f"{ref} lists a file outside itself: {strays[0]!r}", "Do not use that repo or mirror.")
    return files


def files_at(ref: HubRef) -> tuple[HubRef, dict[str, HubFile]]:
    """Return a repo at the commit that `ref` names now, and that commit's files by their paths."""
    commit = HubRef(ref.repo, resolve_commit(ref))
    return commit, {file.path: file for file in list_files(commit)}


def find_file(ref: HubRef, path: str) -> HubFile:
    """Look up one file by its path."""
    for file in list_files(ref, path.rpartition("/")[0]):
        if file.path == path:
            return file
    raise NotOnHub(f"{ref} has no file {path}", f"See what it contains at {endpoint()}/{ref.repo}.")


def library() -> Any:
    try:
        import huggingface_hub
    except ImportError as error:
        raise Failure(
            f"the Hub's client does not import: {error}",
            "`ttbundle verify BUNDLE` checks the bundle's packages.",
        ) from None

    # The library's warnings contain signed URLs, and its 10 MB chunks would make a slow link look stalled.
    huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1 << 16
    try:
        huggingface_hub.get_session()
    except (OSError, ValueError, ImportError) as error:
        raise Failure(
            f"cannot set up HTTPS: {error}", "Check SSL_CERT_FILE, SSL_CERT_DIR, HTTPS_PROXY and ALL_PROXY."
        ) from None
    return huggingface_hub


def watched(call: Callable[[], T], seconds: float = 0, arrived: Callable[[], int] = int) -> T:
    """Run `call` in a thread and return its result, or time out if `arrived()` is unchanged for `seconds`.

    The default timeout outlasts huggingface_hub's own six tries, which resume a partial download.
    """
    from concurrent.futures import Future, wait
    from threading import Thread

    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    patience = seconds or 8 * library().constants.HF_HUB_DOWNLOAD_TIMEOUT
    count, moved_at = 0, time.monotonic()
    # A blocked read cannot be interrupted, so after a timeout the thread ends at its next chunk or at exit.
    Thread(target=work, daemon=True).start()
    while not wait([future], 0.05).done:
        if (now := arrived()) != count:
            count, moved_at = now, time.monotonic()
        elif time.monotonic() - moved_at > patience:
            raise (TimeoutError if seconds else _Stalled)(f"next to nothing came for {patience:.0f} s")
    return future.result()


def retried(ref: HubRef, attempt: Callable[[], T], retry: bool = True) -> T:
    """Call `attempt`, and retry transient failures a few times with backoff, unless `retry` is false."""
    waits = iter(_WAITS if retry else ())
    while True:
        try:
            with hub_errors(ref):
                return attempt()
        except _Transient as failure:
            if (usual := next(waits, None)) is None or failure.retry_after > _LONGEST_WAIT:
                raise
            seconds = max(usual, failure.retry_after)
            say(f"Trying again in {seconds} s: {failure.message}")
            time.sleep(seconds)


@contextmanager
def hub_errors(ref: HubRef) -> Iterator[None]:
    """Turn whatever huggingface_hub, its HTTP client and Xet raise into a Failure that names `ref`."""
    errors = library().errors
    try:
        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            raise error.__cause__ or error from None
    except errors.OfflineModeIsEnabled:
        raise NeedsNetwork(
            f"{ref} is not on this host, and offline mode is on",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to fetch it.",
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(ref, error) from None
    except errors.HFValidationError as error:
        raise Failure(f"{ref.repo} is not a Hub repo's name: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, errors.FileMetadataError) as error:
        raise NeedsNetwork(
            f"{endpoint()} did not answer like a Hub when asked for {ref}: {redact(str(error))}",
            "Check HF_ENDPOINT, and that no proxy or login page is in the way. "
            "A file over 50 GB comes only through Xet, which HF_HUB_DISABLE_XET switches off.",
        ) from None
    except (errors.HTTPError, OSError, RuntimeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # The trouble is with this host's disk.
        raise (NeedsNetwork if type(error) is TimeoutError else _Transient)(
            f"cannot reach {ref} at {_host(error)}: {redact(str(error)) or type(error).__name__}",
            "Check the network and retry. HTTPS_PROXY names a proxy, SSL_CERT_FILE a private CA, and "
            "HF_ENDPOINT a mirror. Large files come from other hosts than the Hub's own, by Xet unless "
            "HF_HUB_DISABLE_XET=1.",
        ) from None


def _host(error: Any) -> str:
    """Name the host that failed, which for a large file is not the Hub itself."""
    with suppress(AttributeError, RuntimeError):
        url = getattr(error, "response", error).request.url
        return f"{url.scheme}://{url.netloc.decode()}"
    named = re.search(r"https?://[\w.:-]+(?=/)", str(error))
    return named[0] if named else endpoint()


def _refusal(ref: HubRef, error: Any) -> Failure:
    errors, response = library().errors, error.response
    page, status = f"{endpoint()}/{ref.repo}", response.status_code
    reason = f"{status} {error.server_message or response.reason_phrase}"
    if isinstance(error, errors.GatedRepoError):
        return Failure(f"{ref.repo} is gated", f"Accept its terms at {page}, then {_LOGIN}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return NotOnHub(
            f"the Hub has no repo {ref.repo}, or it is private",
            f"Check the name. If it is private, {_LOGIN}.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotOnHub(
            f"{ref.repo} has no revision {ref.revision}", f"Choose a commit, branch or tag from {page}."
        )
    if status == 404:
        return NotOnHub(f"{ref.repo} has no such revision or path ({response.url.path})", f"See {page}.")
    if status == 401:
        return Failure(f"the Hub refused your token for {ref.repo} ({reason})", f"Renew it: {_LOGIN}.")
    if status == 403 and response.request.method not in ("GET", "HEAD"):
        return Failure(f"you may not write to {ref.repo} ({reason})", "Use a write token of that namespace.")
    if status == 403:
        return NeedsNetwork(
            f"{ref} is out of reach: {_host(error)} answered {reason}",
            "Check that your token may use this repo, and that your proxy or mirror lets that host through.",
        )
    if status < 500 and status not in (408, 429):
        return Failure(f"the Hub refused a request for {ref} ({reason})")
    failure = _Transient(f"{_host(error)} answered {reason} for {ref}", "Retry in a while.")
    # The Hub's own RateLimit header gives the seconds that are left as t=N.
    limit = response.headers.get("RateLimit") if status == 429 else ""
    if seconds := re.search(r"t=(\d{1,9})", f"t={response.headers.get('Retry-After')} {limit}"):
        failure.retry_after = int(seconds[1])
    return failure
