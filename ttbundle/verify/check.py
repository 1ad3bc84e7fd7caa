"""Finding each changed, missing or extra file of a bundle, part by part. Nothing here needs the network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle import CARD, LOCK, PLAN, Bundle, is_bundle, no_bundle, open_bundle
from ttbundle.runtime.bundle.parts import Difference, Part, Report
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES, finish_update, read_recipe_files
from ttbundle.runtime.engine.caches import ModelInfoPart
from ttbundle.runtime.packages.part import PackagesPart
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.weights.part import WeightsPart
from ttbundle.verify.recipe import check_recipe

RECIPE = "recipe"
COMMON_PARTS = (PackagesPart(), WeightsPart(), ModelInfoPart())


class Mismatch(NamedTuple):
    """A file that differs, and the name of its part."""

    part: str
    file: Difference

    def shown(self, root: Path) -> str:
        """Format the file's path for display, relative to the bundle if the file is inside it."""
        path = self.file.path
        text = str(path.relative_to(root) if path.is_relative_to(root) else path)
        return text if text.isprintable() else ascii(text)


@dataclass(frozen=True)
class Findings:
    """What a check of a whole bundle found."""

    root: Path
    bundle: Bundle | None
    """None if plan.json or bundle.lock cannot be read. Only the recipe is checked then."""
    recipe: Mapping[str, str]
    parts: Sequence[Part]
    reports: Mapping[str, Report]

    @property
    def problems(self) -> list[Mismatch]:
        """List each difference, with its part."""
        return [Mismatch(part, each) for part, report in self.reports.items() for each in report.differences]

    @property
    def notes(self) -> list[str]:
        """List the notes of all the parts."""
        return [note for report in self.reports.values() for note in report.notes]

    @property
    def caches(self) -> set[str]:
        """Return the names of the parts that are caches, which a boot can rebuild."""
        return {part.name for part in self.parts if part.option == "warm"}

    @property
    def digest(self) -> str:
        """Return a digest of the bundle as it is now, including all its edits."""
        return self.digest_with(self.problems)

    def digest_with(self, problems: Sequence[Mismatch]) -> str:
        """Return a host-independent digest of these edits and of the recipe, which pins everything else.

        The model card is left out, as the Hub rewrites it, and so are the caches, which differ by host.
        """
        edits = {
            (part, file.name, file.found or "")
            for part, file in problems
            if (part, file.name) != (RECIPE, CARD) and part not in self.caches
        }
        recipe = {name: sha256 for name, sha256 in self.recipe.items() if name != CARD}
        return f"sha256:{digest_of([recipe, sorted(edits)])}"


def bundle_root(folder: Path) -> Path:
    """Resolve a bundle's folder. One that has lost its plan still counts, so that it can be repaired."""
    if not is_bundle(folder) and not (folder / RECIPE_FILES).is_file():
        raise no_bundle(folder)
    return folder.resolve()


def check(folder: Path, environ: Mapping[str, str], *, quick: bool = False) -> Findings:
    """Check every part. If `quick`, skip hashing large files that are untouched since their last hash."""
    root = bundle_root(folder)
    finish_update(root)
    recipe = read_recipe_files(root)
    try:
        bundle = open_bundle(root, environ)
    except (Failure, FileNotFoundError):
        report = check_recipe(root, recipe, None)
        if not any(each.name in (PLAN, LOCK) for each in report.differences):
            raise
        note = "The packages and the weights were not checked: the plan or the lock cannot be read."
        return Findings(root, None, recipe, (), {RECIPE: report._replace(notes=[note])})
    parts = (*COMMON_PARTS, *target_for(bundle.plan.kind).parts())
    reports = {RECIPE: check_recipe(root, recipe, [part.folder for part in parts])}
    reports |= {part.name: part.check(bundle, environ, quick=quick) for part in parts}
    return Findings(root, bundle, recipe, parts, reports)
