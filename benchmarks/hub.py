"""A Hub on loopback that serves folders from disk, and caps the speed of each connection as a CDN does."""

from __future__ import annotations

import hashlib
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.processes import TTBUNDLE, Sample, run

REPO = "benchmark/model"
_BYTES_PER_SECOND = 100_000_000
_CHUNK = 1 << 20


class Hub(ThreadingHTTPServer):
    """Has one repo, whose one commit holds the files of a folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.digests = {path.name: _digest(path) for path in sorted(folder.iterdir())}
        self.commit = hashlib.sha1(str(self.digests).encode()).hexdigest()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "NO_PROXY": "127.0.0.1"}
        self.spec_table = f'[weights]\nrepo = "{REPO}"\nrevision = "{self.commit}"\n'

    def hf_download(self, cache: Path) -> Sample:
        """Time `hf download` of the whole repo."""
        return hf_download(REPO, "--revision", self.commit, env={**self.env, "HF_HOME": cache})


def hf_download(*args: str, env: dict[str, object]) -> Sample:
    """Time `hf download`, of the huggingface_hub that ttbundle itself has."""
    return run(TTBUNDLE.with_name("hf"), "download", *args, env={**env, "HF_HUB_DISABLE_UPDATE_CHECK": 1})


@contextmanager
def hub_of(folder: Path) -> Iterator[Hub]:
    """Serve a folder for the length of the block."""
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _digest(path: Path) -> str:
    """Return the name that the Hub gives a file: its SHA-256 if it is in LFS, or else its git id."""
    if path.suffix != ".safetensors":
        return hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        if path.startswith(f"/api/models/{REPO}/tree/"):
            self._send_json([self._listed(name) for name in hub.digests])
        elif path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in hub.digests]
            self._send_json({"id": REPO, "sha": hub.commit, "private": False, "siblings": siblings})
        elif name in hub.digests:
            with suppress(ConnectionError):
                self._send_file(name)
        else:
            self._begin(404, 0, {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self) -> None:
        self.do_GET()

    def _listed(self, name: str) -> dict[str, object]:
        digest, size = self.server.digests[name], (self.server.folder / name).stat().st_size
        lfs = {"lfs": {"oid": digest, "size": size, "pointerSize": 134}} if len(digest) == 64 else {}
        return {"type": "file", "path": name, "size": size, "oid": digest[:40], **lfs}

    def _begin(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, value: object) -> None:
        data = json.dumps(value).encode()
        self._begin(200, len(data), {"Content-Type": "application/json"})
        self.wfile.write(data)

    def _send_file(self, name: str) -> None:
        path = self.server.folder / name
        first, end = 0, (size := path.stat().st_size)
        headers = {"ETag": f'"{self.server.digests[name]}"', "X-Repo-Commit": self.server.commit}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        self._begin(206 if asked else 200, end - first, headers | {"Accept-Ranges": "bytes"})
        if self.command == "HEAD":
            return
        with path.open("rb") as file:
            started = time.perf_counter()
            for offset in range(first, end, _CHUNK):
                sent = self.connection.sendfile(file, offset, min(_CHUNK, end - offset))
                time.sleep(
                    max(0, started + (offset + sent - first) / _BYTES_PER_SECOND - time.perf_counter())
                )
