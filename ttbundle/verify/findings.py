"""What a check of a bundle found."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.tree import Tree
from ttbundle.runtime.bundle import Bundle

Part = Literal["recipe", "packages", "weights"]
Kind = Literal["changed", "missing", "extra"]

_CARD = "README.md"


@dataclass(frozen=True)
class Problem:
    part: Part
    kind: Kind
    folder: Path
    """The bundle, its environment, or a folder of weights."""
    name: str
    found: str | None
    """The sha256 of what is there, or where a link points."""

    @classmethod
    def at(cls, part: Part, kind: Kind, folder: Path, name: str) -> Problem:
        return cls(part, kind, folder, name, content_of(folder / name))

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def shown(self, root: Path) -> str:
        text = str(self.path.relative_to(root) if self.path.is_relative_to(root) else self.path)
        return text if text.isprintable() else ascii(text)


@dataclass(frozen=True)
class Findings:
    root: Path
    bundle: Bundle | None
    """None if its plan or lock cannot be read, which leaves only the recipe to check."""
    recipe: Mapping[str, str]
    packages: Tree | None
    """None if there is no environment, or it has no record."""
    weights: Mapping[Path, Mapping[str, str]]
    """The digests that each folder should have."""
    problems: Sequence[Problem]
    bytecode: Collection[str]
    """In the environment: bytecode that differs only because its source does."""
    notes: Sequence[str]

    def of(self, part: Part) -> list[Problem]:
        return [problem for problem in self.problems if problem.part == part]

    @property
    def counts(self) -> dict[Part, int]:
        return {
            "recipe": len(self.recipe),
            "packages": len(self.packages.files) + len(self.packages.links) if self.packages else 0,
            "weights": sum(map(len, self.weights.values())),
        }

    @property
    def digest(self) -> str:
        """The recipe pins every package and weight, so it and the edits say all, wherever the folder lies.

        The card is left out: the Hub rewrites it.
        """
        edits = {
            (each.part, each.name, each.found or "")
            for each in self.problems
            if (each.part, each.name) != ("recipe", _CARD)
        }
        recipe = {name: sha256 for name, sha256 in self.recipe.items() if name != _CARD}
        return f"sha256:{digest_of([recipe, sorted(edits)])}"


def content_of(path: Path) -> str | None:
    if path.is_file():
        return sha256_file(path)
    return str(path.readlink()) if path.is_symlink() else None
