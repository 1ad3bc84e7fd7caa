"""The Hugging Face Hub: its addresses, commits and file lists, and checked downloads.

huggingface_hub (1.x or 2.x, imported on first use) makes every request. This module adds what it lacks:
a check of each digest, another try after an outage, and an end to a transfer that has stopped moving.
"""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import start_flush, stays_inside
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.ownership import SCRATCH
from ttbundle.runtime.base.progress import BYTES, Progress
from ttbundle.runtime.base.secrets import redact

T = TypeVar("T")
ADDRESS = (
    r"(?a)(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?:(?:@|/(?:tree|blob|resolve|commit)/)(?P<revision>refs/pr/\d+|\w[\w.+-]*))?(?P<path>/.*)?"
)
_AT_ONCE = 16
_ANSWER_SECONDS = 15
_WAITS = (1, 2, 4)
_LONGEST_WAIT = 600
_LOGIN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class HubRef:
    """A repo at a commit, branch or tag."""

    repo: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"


class NotOnHub(Failure):
    """The repo, revision or file does not exist, as far as this login can see."""


class HubFile(NamedTuple):
    """A file as the Hub lists it: large (LFS) files with their sha256, the others with git's blob id."""

    path: str
    size: int
    sha256: str | None
    blob_id: str = ""

    def check(self, path: Path) -> str | None:
        """Return the sha256 of the file at `path` if it has this file's content."""
        if not path.is_file() or path.stat().st_size != self.size:
            return None
        if self.sha256:
            return self.sha256 if sha256_file(path) == self.sha256 else None
        sha256, blob = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                sha256.update(chunk)
                blob.update(chunk)
        return sha256.hexdigest() if blob.hexdigest() == self.blob_id else None


def split_hub(text: str) -> tuple[str, str | None, str]:
    """Split `org/name[@revision][/path]`, or the address of a page on the Hub, into those three."""
    match = re.fullmatch(ADDRESS, unquote(re.sub(r"[?#].*", "", text.strip())).rstrip("/"))
    if not match or match["repo"].startswith(("huggingface.co/", "hf.co/")):
        raise ValueError("must name a Hub repo, as org/name or by its address; a folder goes in weights.path")
    return match["repo"], match["revision"], match["path"] or ""


def is_commit(revision: str) -> bool:
    """Tell whether a revision is a full commit id, whose files never change."""
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def endpoint() -> str:
    """Return the Hub's address without a mirror's password, as messages end up in logs."""
    from huggingface_hub import constants

    return re.sub(r"//[^/]*@", "//", str(constants.ENDPOINT))


def repo_info(ref: HubRef, *, retry: bool = True) -> dict[str, Any]:
    """Return what the Hub says of a revision, such as its `sha`, `private`, `tags` and `cardData`."""

    def request() -> dict[str, Any]:
        info = _library().model_info(ref.repo, revision=ref.revision)
        if not is_commit(info.sha):
            raise ValueError(info.sha)
        return {**vars(info), "cardData": info.card_data.to_dict() if info.card_data else {}}

    return _retried(ref, lambda: _watched(request, _ANSWER_SECONDS), retry)


def resolve_commit(ref: HubRef) -> str:
    """Return the commit that a branch or tag names now."""
    return ref.revision if is_commit(ref.revision) else str(repo_info(ref)["sha"])


def list_files(ref: HubRef, folder: str = "", *, retry: bool = True) -> list[HubFile]:
    """List every file below `folder`, by its path from the repo's root."""

    def request() -> list[HubFile]:
        rows = _library().list_repo_tree(ref.repo, folder.strip("/"), recursive=True, revision=ref.revision)
        return [
            HubFile(row.path, int(row.size), row.lfs.sha256 if row.lfs else None, row.blob_id)
            for row in rows
            if isinstance(row, _library().hf_api.RepoFile)
        ]

    repo_info(ref, retry=retry)  # Where there is no Hub at all, a listing is slow to give up.
    files = _retried(ref, lambda: _watched(request), retry)
    if strays := [file.path for file in files if not stays_inside(file.path)]:
        raise Failure(f"{ref} lists a file outside itself: {strays[0]!r}", "Do not use that repo or mirror.")
    return files


def find_file(ref: HubRef, path: str) -> HubFile:
    """Look up one file by its path."""
    for file in list_files(ref, path.rpartition("/")[0]):
        if file.path == path:
            return file
    raise NotOnHub(f"{ref} has no file {path}", f"See what it holds at {endpoint()}/{ref.repo}.")


def download(ref: HubRef, path: str, target: Path) -> None:
    """Fetch one file by its path."""
    fetch(ref, find_file(ref, path), target)


def fetch_all(wanted: Mapping[Path, tuple[HubRef, HubFile]]) -> dict[Path, str]:
    """Fetch files side by side to these paths, showing the progress, and return each one's sha256."""
    from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
    from threading import Event

    arrived, progress, stop = dict.fromkeys(wanted, 0), Progress(), Event()
    total = sum(file.size for _, file in wanted.values())

    def fetch_one(target: Path) -> tuple[Path, str]:
        def advance(count: int) -> None:
            if stop.is_set():
                raise CancelledError
            arrived[target] = count
            progress.count("Downloading", sum(arrived.values()), total, BYTES)

        advance(0)
        return target, fetch(*wanted[target], target, advance)

    with progress, ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            largest_first = sorted(wanted, key=lambda target: -wanted[target][1].size)
            tasks = [pool.submit(fetch_one, target) for target in largest_first]
            return dict(task.result() for task in as_completed(tasks))
        finally:
            stop.set()


def fetch(ref: HubRef, file: HubFile, target: Path, progress: Callable[[int], object] = int) -> str:
    """Download to `target`, which appears only whole and checked, and return its sha256.

    `progress` is told often how many bytes have arrived, and may raise to cancel the download.
    """
    from tempfile import TemporaryDirectory

    def attempt() -> str | None:
        with TemporaryDirectory(prefix=SCRATCH, dir=target.parent, ignore_cleanup_errors=True) as scratch:
            if sha256 := _Transfer(Path(scratch), progress).run(ref, file):
                Path(scratch, file.path).replace(target)
            return sha256

    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        if sha256 := _retried(ref, attempt):
            return sha256
    raise Failure(
        f"{file.path} from {ref} does not match its digest",
        "It arrived damaged twice. Check your proxy or mirror, and retry.",
    )


def _library() -> Any:
    try:
        import huggingface_hub
    except ImportError as error:
        raise Failure(
            f"cannot use the Hub: {error}", "`ttbundle verify BUNDLE` checks the bundle's packages."
        ) from None

    # Its warnings hold signed addresses, and its 10 MB chunks would make a slow link look like a dead one.
    huggingface_hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1 << 16
    try:
        huggingface_hub.get_session()
    except (OSError, ValueError, ImportError) as error:
        raise Failure(
            f"cannot set up HTTPS: {error}", "Check SSL_CERT_FILE, SSL_CERT_DIR, HTTPS_PROXY and ALL_PROXY."
        ) from None
    return huggingface_hub


class _Stalled(TimeoutError):
    """A download has stopped moving. Unlike a Hub that never answers, it is worth another try."""


def _watched(call: Callable[[], T], seconds: float = 0, arrived: Callable[[], int] = int) -> T:
    """Return what a call of the library returns, unless `arrived` stays the same for `seconds`.

    By default that outlasts the library's own six tries, which keep the bytes that have come.
    """
    from concurrent.futures import Future, wait
    from threading import Thread

    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    patience = seconds or 8 * _library().constants.HF_HUB_DOWNLOAD_TIMEOUT
    count, moved_at = 0, time.monotonic()
    # Nothing can interrupt a blocked read, so the thread is left to end at its next chunk, or with us.
    Thread(target=work, daemon=True).start()
    while not wait([future], 0.05).done:
        if (now := arrived()) != count:
            count, moved_at = now, time.monotonic()
        elif time.monotonic() - moved_at > patience:
            raise (TimeoutError if seconds else _Stalled)(f"next to nothing came for {patience:.0f} s")
    return future.result()


class _Transfer:
    """One try at a file. It is hashed and sent to the disk as it arrives, so that little is left to do."""

    def __init__(self, scratch: Path, progress: Callable[[int], object]) -> None:
        self._scratch, self._progress, self._digest = scratch, progress, hashlib.sha256()
        self._reader: BinaryIO | None = None
        self._counts: dict[str, int] = {}
        """The bytes that each progress bar has told of. Xet has two, for those received and those written."""
        self._over = False

    def run(self, ref: HubRef, file: HubFile) -> str | None:
        """Download the file into the scratch folder, and return its sha256 if it is the right one."""
        # With an empty cache_dir, the library copies nothing unchecked from the user's cache.
        options = {"local_dir": self._scratch, "cache_dir": self._scratch, "tqdm_class": self._bar()}
        call = partial(_library().hf_hub_download, ref.repo, file.path, revision=ref.revision, **options)
        try:
            _watched(call, arrived=self._follow)
            self._follow()
            # More bytes written than the file has mean a fresh start, which overwrote what had been hashed.
            written = min(self._counts.values(), default=0)
            if written <= file.size and self._digest.hexdigest() == file.sha256:
                return file.sha256
            return file.check(self._scratch / file.path)
        finally:
            self._over = True
            if self._reader:
                self._reader.close()

    def _follow(self) -> int:
        """Hash what has been written since the last call, and return how many bytes have come."""
        for path in () if self._reader else self._scratch.rglob("*.incomplete"):
            with suppress(FileNotFoundError):
                self._reader = path.open("rb", buffering=0)
        while True:
            self._progress(count := max(self._counts.values(), default=0))
            if not (self._reader and (chunk := self._reader.read(4 << 20))):
                return count
            start_flush(self._reader.fileno())
            self._digest.update(chunk)

    def _bar(self) -> type:
        """Make the progress bar through which the library tells of each chunk."""
        transfer, counts = self, self._counts

        class Bar(_library().utils.tqdm):  # type: ignore[misc]
            def __init__(self, total: int | None = None, desc: str = "", **_: Any) -> None:
                super().__init__(total=total, disable=True)
                self.label = desc

            def update(self, count: int) -> None:
                if transfer._over:
                    raise TimeoutError
                counts[self.label] = counts.get(self.label, 0) + max(count, 0)

        return Bar


def _retried(ref: HubRef, attempt: Callable[[], T], retry: bool = True) -> T:
    """Call `attempt` until it gets through, for as long as the trouble is of a kind that passes."""
    waits = iter(_WAITS if retry else ())
    while True:
        try:
            with hub_errors(ref):
                return attempt()
        except _Passing as failure:
            if (usual := next(waits, None)) is None or failure.retry_after > _LONGEST_WAIT:
                raise
            seconds = max(usual, failure.retry_after)
            say(f"Trying again in {seconds} s: {failure.message}")
            time.sleep(seconds)


class _Passing(NeedsNetwork):
    """An outage or a rate limit. `retry_after` is how many seconds the Hub asked us to wait."""

    retry_after = 0


@contextmanager
def hub_errors(ref: HubRef) -> Iterator[None]:
    """Turn whatever huggingface_hub, its HTTP client and Xet raise into a Failure that names `ref`."""
    errors = _library().errors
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
        raise (NeedsNetwork if type(error) is TimeoutError else _Passing)(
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
    errors, response = _library().errors, error.response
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
    failure = _Passing(f"{_host(error)} answered {reason} for {ref}", "Retry in a while.")
    # The Hub's own RateLimit header gives the seconds that are left as t=N.
    limit = response.headers.get("RateLimit") if status == 429 else ""
    if seconds := re.search(r"t=(\d{1,9})", f"t={response.headers.get('Retry-After')} {limit}"):
        failure.retry_after = int(seconds[1])
    return failure
