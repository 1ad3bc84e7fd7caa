"""The interface behind which each part of a bundle's folder lists, checks and repairs its own files.

The parts are the recipe, the packages, the weights, vLLM's model information and those of the target.
`verify`, `pack` and `unpack` loop over them, and know nothing of their records.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal, NamedTuple

from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.tree import File, Tree, differing, walk
from ttbundle.runtime.bundle import Bundle

Incoming = Mapping[str, Sequence[str]]
"""Each folder or file to take from an archive, with the user's files in the folder that it replaces."""


class Difference(NamedTuple):
    """One file that is not as its part's record says."""

    kind: Literal["changed", "missing", "extra"]
    folder: Path
    name: str
    found: str | None
    """The sha256 of what is there, or where a link points."""

    @classmethod
    def at(cls, folder: Path, name: str, *, extra: bool = False) -> Difference:
        """Describe what lies under a name that is known to differ."""
        path = folder / name
        if not os.path.lexists(path):
            return cls("missing", folder, name, None)
        found = sha256_file(path) if path.is_file() else str(path.readlink()) if path.is_symlink() else None
        return cls("extra" if extra else "changed", folder, name, found)

    @property
    def path(self) -> Path:
        return self.folder / self.name


class Report(NamedTuple):
    """What the check of one part found."""

    checked: int = 0
    differences: Sequence[Difference] = ()
    notes: Sequence[str] = ()


class Listing(NamedTuple):
    """Files of one folder that go into an archive. An empty sha256 is worked out while packing."""

    path: str
    """Where the folder lies in the archive; empty for the top."""
    folder: Path
    tree: Tree

    @classmethod
    def of(cls, path: str, folder: Path, digests: Mapping[str, str]) -> Listing:
        """List those of these plain files that exist."""
        present = (name for name in digests if (folder / name).is_file())
        files = {name: File(digests[name], (folder / name).stat().st_size, False) for name in present}
        return cls(path, folder, Tree(files))


class Part:
    """One part of a bundle's folder. A part overrides only what it has to do."""

    name: str
    option: Literal["weights", "warm"] | None = None
    """The option of `pack` without which this part stays out of an archive."""

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        """Compare the files with their record, offline. If `quick`, trust large files that are untouched."""
        return Report()

    def repair(self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]) -> None:
        """Restore these files and no others, saving edits aside. A Failure says why some are left."""

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterable[Listing]:
        """List the files to pack, as recorded. The caller puts the report's differences in their place."""
        return ()

    def receiving(
        self, root: Path, unpacked: Path, digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        """Claim this part's paths in an unpacked archive, and hold the locks while they replace `root`'s.

        `digests` has the sha256 of each unpacked file. The part removes from `unpacked` what it does not
        want, and changes nothing in `root`, which may be empty or damaged.
        """
        return nullcontext({})


def compare(folder: Path, recorded: Tree) -> list[Difference]:
    """Name each file and link of a folder that is changed, missing or extra."""
    present = dict(walk(folder))
    links = {name: str((folder / name).readlink()) for name, entry in present.items() if entry.is_symlink()}
    wrong = differing(folder, recorded.files)
    wrong += [name for name, target in recorded.links.items() if links.get(name) != target]
    extra = sorted(present.keys() - recorded.files.keys() - recorded.links.keys())
    return [Difference.at(folder, name, extra=name in extra) for name in (*wrong, *extra)]
