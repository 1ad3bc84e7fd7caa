"""The rules that every download follows: when it has stalled, how it is retried, and which CAs it trusts."""

import http.client
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.errors import NeedsNetwork
from ttbundle.runtime.base.progress import BYTES, Progress

STALL_SECONDS = 30
STALL_BYTES = 1000
"""A transfer that brings fewer bytes than this in STALL_SECONDS has stalled, and is started again."""
PAUSES = (0, 0, 1, 3)
"""How many seconds to wait before each try."""
_HOST_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def certificates(environ: Mapping[str, str], venv: Path) -> str | None:
    """Return the CA file to trust: the user's, else the host's, else that of the environment `venv`.

    The path that is built into a bundle's own OpenSSL does not exist, so one must be named.
    """
    named = (environ.get(name) for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    usual = (str(path) for path in (*_HOST_CERTIFICATES, venv / "ssl/cacert.pem") if Path(path).exists())
    return next(filter(None, named), None) or (None if environ.get("SSL_CERT_DIR") else next(usual, None))


def download(url: str, target: Path, ca_file: str | None) -> None:
    """Download a file, and try again if its server stalls, drops the connection or is busy."""
    context = ssl.create_default_context(cafile=ca_file)
    for pause in PAUSES:
        time.sleep(pause)
        try:
            return _transfer(url, target, context)
        except urllib.error.HTTPError as error:
            cause = f"its source answered {error.code}"
            if error.code < 500 and error.code != http.HTTPStatus.TOO_MANY_REQUESTS:
                break
        except urllib.error.URLError as error:  # No retry: a host with no network should fail fast.
            cause = f"its source is out of reach ({error.reason})"
            break
        except (TimeoutError, ConnectionError, ssl.SSLError, http.client.HTTPException) as error:
            cause = f"the transfer broke off ({error})"
    raise NeedsNetwork(f"could not fetch {target.name}: {cause}")


def _transfer(url: str, target: Path, context: ssl.SSLContext) -> None:
    since, had = time.monotonic(), 0
    with (
        urllib.request.urlopen(url, timeout=STALL_SECONDS, context=context) as reply,
        target.open("wb") as file,
        Progress() as progress,
    ):
        total = reply.length or 0
        while chunk := reply.read1(1 << 20):
            file.write(chunk)
            progress.count(f"Fetching {target.name}", file.tell(), total, BYTES)
            if file.tell() - had >= STALL_BYTES:
                since, had = time.monotonic(), file.tell()
            elif time.monotonic() - since > STALL_SECONDS:
                raise TimeoutError("it stalled")
        if file.tell() < total:
            raise ConnectionError("it ended early")
