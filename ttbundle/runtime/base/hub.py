"""Reading from the Hugging Face Hub: commits, file lists, and checked downloads that resume.

huggingface_hub (1.x or 2.x, imported on first use) supplies the endpoint, the login, proxies and offline
mode. The requests are ours, because its own have no time limit, and its downloads restart after a kill.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import stays_inside

PARTIAL = ".part"
_CONNECT_SECONDS = 8
_ANSWER_SECONDS = 15
_TRIES = 3
_CHUNK = 1 << 20
_LOGIN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class HubRef:
    repo: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"


class NotOnHub(Failure):
    """The repo, revision or file does not exist, as far as this login can see."""


class HubFile(NamedTuple):
    path: str
    size: int
    sha256: str | None
    """The Hub gives this for large (LFS) files, and only git's blob id for the others."""
    blob_id: str = ""

    def check(self, path: Path) -> str | None:
        """The sha256 of the file at `path`, if it has this file's content."""
        if not path.is_file() or path.stat().st_size != self.size:
            return None
        digests = _Digests(self)
        digests.read(path)
        return digests.verified()


class _Digests:
    def __init__(self, file: HubFile) -> None:
        self._file = file
        self._sha256 = hashlib.sha256()
        self._git = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
        self.size = 0

    def update(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._sha256.update(chunk)
        if not self._file.sha256:
            self._git.update(chunk)

    def read(self, path: Path) -> None:
        with path.open("rb", buffering=0) as stream:
            while chunk := stream.read(_CHUNK):
                self.update(chunk)

    def verified(self) -> str | None:
        sha256 = self._sha256.hexdigest()
        known = self._file.sha256
        return sha256 if (sha256 == known if known else self._git.hexdigest() == self._file.blob_id) else None


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def _base_url() -> str:
    from huggingface_hub import constants

    return str(constants.ENDPOINT)


def endpoint() -> str:
    """The Hub's address for messages, which end up in logs: without a mirror's password."""
    return re.sub(r"//[^/]*@", "//", _base_url())


@contextmanager
def hub_errors(ref: HubRef) -> Iterator[None]:
    """Turn whatever huggingface_hub and its HTTP client raise into a Failure that names `ref`."""
    from huggingface_hub import errors

    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise NeedsNetwork(
            f"{ref} is not on this host, and offline mode is on",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to fetch it.",
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(ref, error) from None
    except errors.HFValidationError as error:
        raise Failure(f"{ref.repo} is not a Hub repo's name: {error}") from None
    except _transport_error() as error:
        raise NeedsNetwork(
            f"cannot reach {ref} at {endpoint()}: {str(error) or type(error).__name__}",
            "Check the network and retry. HTTPS_PROXY names a proxy, SSL_CERT_FILE a private CA, "
            "and HF_ENDPOINT a mirror.",
        ) from None


def _transport_error() -> type[Exception]:
    from huggingface_hub.errors import HfHubHTTPError

    # The root of httpx's errors under 1.x, and of httpx2's under 2.x.
    return HfHubHTTPError.__bases__[0]


def _refusal(ref: HubRef, error: Any) -> Failure:
    from huggingface_hub import errors

    page, status = f"{endpoint()}/{ref.repo}", error.response.status_code
    reason = f"{status} {error.server_message or error.response.reason_phrase}"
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
        return NotOnHub(
            f"{ref.repo} has no such revision or path ({error.response.url.path})", f"See {page}."
        )
    if status == 401:
        return Failure(f"the Hub refused your token for {ref.repo} ({reason})", f"Renew it: {_LOGIN}.")
    if status == 403 and error.response.request.method != "GET":
        return Failure(f"you may not write to {ref.repo} ({reason})", "Use a write token of that namespace.")
    if status == 403:
        return NeedsNetwork(
            f"{ref} is out of reach: {endpoint()} answered {reason}",
            "Check that your token may use this repo, and that your proxy or mirror lets it through.",
        )
    if status < 500 and status != 429:
        return Failure(f"the Hub refused a request for {ref} ({reason})")
    return NeedsNetwork(f"{endpoint()} answered {reason} for {ref}", "Retry in a while.")


def session() -> Any:
    """huggingface_hub's HTTP client, with time limits."""
    import huggingface_hub

    try:
        client: Any = huggingface_hub.get_session()
    except (OSError, ValueError, ImportError) as error:
        raise Failure(
            f"cannot set up HTTPS: {error}", "Check SSL_CERT_FILE, SSL_CERT_DIR, HTTPS_PROXY and ALL_PROXY."
        ) from None
    # A mirror may fetch a whole shard before it sends the first byte.
    patience = max(huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT, 60)
    client.timeout = (_CONNECT_SECONDS, patience, patience, None)
    return client


def _headers() -> dict[str, str]:
    from huggingface_hub import constants, get_token

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


def _check(response: Any) -> None:
    from huggingface_hub import hf_raise_for_status

    hf_raise_for_status(response)


def _pages(ref: HubRef, route: str, rest: str = "") -> Iterator[Any]:
    url = f"{_base_url()}/api/models/{quote(ref.repo)}/{route}/{quote(ref.revision, safe='')}{rest}"
    while url:
        with hub_errors(ref):
            response = session().get(url, headers=_headers(), timeout=(_CONNECT_SECONDS, _ANSWER_SECONDS))
            _check(response)
        yield response.json()
        url = response.links.get("next", {}).get("url")


@contextmanager
def _understood(ref: HubRef) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError):
        raise NeedsNetwork(
            f"{endpoint()} did not answer like a Hub when asked for {ref}",
            "Check HF_ENDPOINT, and that no proxy or login page is in the way.",
        ) from None


def repo_info(ref: HubRef) -> dict[str, Any]:
    """What the Hub says of a revision: `sha`, and where it has them `private`, `tags` and `cardData`."""
    with _understood(ref):
        info: dict[str, Any] = next(_pages(ref, "revision"))
        if not is_commit(info["sha"]):
            raise ValueError
    return info


def resolve_commit(ref: HubRef) -> str:
    return ref.revision if is_commit(ref.revision) else str(repo_info(ref)["sha"])


def list_files(ref: HubRef, folder: str = "") -> list[HubFile]:
    """Every file below `folder`, by its path from the repo's root."""
    rest = f"/{quote(folder.strip('/'))}" if folder else ""
    with _understood(ref):
        files = [
            HubFile(row["path"], int(row["size"]), (row.get("lfs") or {}).get("oid"), row["oid"])
            for page in _pages(ref, "tree", f"{rest}?recursive=true")
            for row in page
            if row["type"] == "file"
        ]
        strays = [file.path for file in files if not stays_inside(file.path)]
    if strays:
        raise Failure(f"{ref} lists a file outside itself: {strays[0]!r}", "Do not use that repo or mirror.")
    return files


def download(ref: HubRef, path: str, target: Path) -> None:
    """Fetch one file by its path. With a HubFile at hand, `fetch` saves a request."""
    for file in list_files(ref, path.rpartition("/")[0]):
        if file.path == path:
            fetch(ref, file, target)
            return
    raise NotOnHub(f"{ref} has no file {path}", f"See what it holds at {endpoint()}/{ref.repo}.")


def partial_of(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


def fetch(ref: HubRef, file: HubFile, target: Path, progress: Callable[[int], object] = int) -> str:
    """Download to `target`, which appears only whole and checked, and return its sha256.

    It continues what an earlier call left in `partial_of(target)`, so two calls must not share a target
    at once. `progress` is told how many bytes are there.
    """
    partial = partial_of(target)
    partial.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        if sha256 := _complete(ref, file, partial, progress).verified():
            partial.replace(target)
            return sha256
        partial.unlink()
    raise Failure(
        f"{file.path} from {ref} does not match its digest",
        "It arrived damaged twice. Check your proxy or mirror, and retry.",
    )


def _complete(ref: HubRef, file: HubFile, partial: Path, progress: Callable[[int], object]) -> _Digests:
    url = f"{_base_url()}/{quote(ref.repo)}/resolve/{quote(ref.revision, safe='')}/{quote(file.path)}"
    digests, failures = _Digests(file), 0
    with partial.open("ab") as output:
        digests.read(partial)
        while digests.size < file.size:
            start = digests.size
            headers = _headers() | (
                {"Range": f"bytes={start}-", "Accept-Encoding": "identity"} if start else {}
            )
            try:
                with hub_errors(ref), session().stream("GET", url, headers=headers) as response:
                    _check(response)
                    if response.status_code != 206:
                        output.truncate(0)
                        digests = _Digests(file)
                    for chunk in response.iter_bytes():
                        output.write(chunk)
                        digests.update(chunk)
                        progress(digests.size)
                        if digests.size > file.size:
                            break
                break
            except NeedsNetwork:
                # A long download may be cut any number of times, as long as it gains ground.
                failures = 0 if digests.size > start else failures + 1
                if failures == _TRIES:
                    raise
                time.sleep(failures / 2)
        output.flush()
        os.fsync(output.fileno())
    return digests
