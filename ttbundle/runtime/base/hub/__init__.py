"""The Hugging Face Hub's addresses and files. `client` asks about them, and `transfers` fetches them."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ttbundle.runtime.base.hashes import sha256_file

ADDRESS = (
    r"(?a)(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?:(?:@|/(?:tree|blob|resolve|commit)/)(?P<revision>refs/pr/\d+|\w[\w.+-]*))?(?P<path>/.*)?"
)


@dataclass(frozen=True)
class HubRef:
    """A repo at a commit, branch or tag."""

    repo: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"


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
