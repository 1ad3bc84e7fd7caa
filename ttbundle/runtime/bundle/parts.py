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

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.tree import File, Tree
from ttbundle.runtime.bundle import Bundle

Incoming = Mapping[str, Sequence[str] | None]
"""Maps each of a part's paths in an archive to the user's files in the folder that the path will replace.

None in place of the files means: keep what the bundle has at that path, and skip the archive's copy.
"""


class Difference(NamedTuple):
    """One file that is not as its part's record says."""

    kind: Literal["changed", "missing", "extra", "unconfirmed"]
    folder: Path
    name: str
    found: str | None
    """The sha256 of what is there, or where a link points."""

    @classmethod
    def at(cls, folder: Path, name: str, *, extra: bool = False) -> Difference:
        """Make the Difference for a name that is known to differ, from what is on disk now."""
        path = folder / name
        if not os.path.lexists(path):
            return cls("missing", folder, name, None)
        found = sha256_file(path) if path.is_file() else str(path.readlink()) if path.is_symlink() else None
        return cls("extra" if extra else "changed", folder, name, found)

    @property
    def path(self) -> Path:
        """Return the file's whole path."""
        return self.folder / self.name


class Report(NamedTuple):
    """What the check of one part found."""

    checked: int = 0
    differences: Sequence[Difference] = ()
    notes: Sequence[str] = ()


class Listing(NamedTuple):
    """Files of one folder that go into an archive. An empty sha256 is worked out while packing."""

    path: str
    """The folder's path in the archive; empty for the top level."""
    folder: Path
    tree: Tree
    weights: str | None = None
    """The name prefix of the files that are weights, if any. Those are private unless world-readable."""

    @classmethod
    def of(cls, path: str, folder: Path, digests: Mapping[str, str], weights: str | None = None) -> Listing:
        """List those of these plain files that exist."""
        present = (name for name in digests if (folder / name).is_file())
        files = {name: File(digests[name], (folder / name).stat().st_size, False) for name in present}
        return cls(path, folder, Tree(files), weights)


class Part:
    """One part of a bundle's folder. A part overrides only what it has to do."""

    name: str
    folder = ""
    """Its folder at the top of the bundle, if that could be mistaken for a stray Python package."""
    option: Literal["weights", "warm"] | None = None
    """The option of `pack` without which this part stays out of an archive."""

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        """Compare the files with their record, offline. If `quick`, trust large files that are untouched."""
        return Report()

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        """Restore just these files, saving edits aside, and clear up after a repair that was killed.

        Return why each file that is left could not be restored, or raise one Failure for all of them.
        """
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterable[Listing]:
        """List the files to pack, as recorded. The caller then applies the report's differences."""
        return ()

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        """Claim this part's paths in an archive, and hold its locks while the caller replaces them.

        `digests` has the sha256 of each file in the archive. `root` may be empty or damaged.
        """
        return nullcontext({})

    def beside(self, root: Path, arrived: Path) -> str | None:
        """Name another folder to unpack `arrived` to, as a server is using its usual one, or return None.

        `arrived` is in the extracted archive. If the named folder exists, it must have the same version.
        """
        return None


def below(path: str, digests: Mapping[str, str]) -> dict[str, str]:
    """Select the digests of one folder's files, by their names within it."""
    prefix = f"{path}/"
    return {name.removeprefix(prefix): sha256 for name, sha256 in digests.items() if name.startswith(prefix)}


def folders_below(path: str, digests: Mapping[str, str]) -> list[str]:
    """Name the folders directly below `path` in an archive."""
    return sorted({name.partition("/")[0] for name in below(path, digests) if "/" in name})
