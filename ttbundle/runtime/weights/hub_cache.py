"""Reading huggingface_hub's caches: the bundle's own, which `tt-model pull` fills, and the user's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubFile, HubRef, is_commit
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.weights.edits import files_in


@dataclass(frozen=True)
class HubCaches:
    roots: tuple[Path, ...]
    plain: Path
    """Where some versions of tt-model download the weights to, as plain files."""

    def _repos(self, ref: HubRef) -> list[Path]:
        return [root / f"models--{ref.repo.replace('/', '--')}" for root in self.roots]

    def copies(self, ref: HubRef, file: HubFile) -> list[Path]:
        """Where this file may be. A blob serves every revision that has the same content."""
        places = (f"blobs/{file.sha256 or file.blob_id}", f"snapshots/{ref.revision}/{file.path}")
        return [repo / place for repo in self._repos(ref) for place in places]

    def commit(self, ref: HubRef) -> str | None:
        for repo in self._repos(ref):
            path = repo / "refs" / ref.revision
            if readable(path) and is_commit(commit := path.read_text(errors="replace").strip()):
                return commit
        return None

    def tree(self, ref: HubRef) -> list[HubFile] | None:
        """The commit's full listing, which newer clients keep."""
        for repo in (*self._repos(ref), self.plain / ".cache/huggingface"):
            try:
                tree = json.loads((repo / f"trees/{ref.revision}.json").read_bytes())
                if tree["format_version"] == 1:
                    return [
                        HubFile(name, row["size"], row.get("lfs_sha256"), row["blob_id"])
                        for name, row in tree["files"].items()
                        if stays_inside(name)
                    ]
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                continue
        return None

    def snapshot(self, ref: HubRef) -> list[HubFile]:
        """The files of the commit that happen to be here."""
        paths = {
            name: folder / name
            for folder in (repo / "snapshots" / ref.revision for repo in self._repos(ref))
            for name in files_in(folder)
        }
        return [_described(name, path) for name, path in paths.items() if readable(path)]

    def known_absent(self, ref: HubRef, name: str) -> bool:
        return any(readable(repo / ".no_exist" / ref.revision / name) for repo in self._repos(ref))


def readable(path: Path) -> bool:
    """A shared cache may hold other users' files, and those are no reason to fail."""
    return os.access(path, os.R_OK) and path.is_file()


def _described(name: str, path: Path) -> HubFile:
    blob = path.readlink().name if path.is_symlink() else ""
    if is_commit(blob):
        return HubFile(name, path.stat().st_size, None, blob)
    # A cache that was copied without its links has lost the digests that were the blobs' names.
    return HubFile(
        name, path.stat().st_size, blob if re.fullmatch("[0-9a-f]{64}", blob) else sha256_file(path)
    )


def hub_caches(bundle: Bundle, environ: Mapping[str, str]) -> HubCaches:
    cache_home = environ.get("XDG_CACHE_HOME") or f"{environ.get('HOME') or '~'}/.cache"
    home = environ.get("HF_HOME") or f"{cache_home}/huggingface"
    users = environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    expanded = Path(os.path.expanduser(users))  # noqa: PTH111 - Path's own raises for a user with no home
    roots = dict.fromkeys((bundle.state / ".hf/hub", bundle.root / ".hf/hub", expanded))
    return HubCaches(tuple(roots), bundle.root / LOCAL_WEIGHTS)
