"""`ttbundle verify`: checking, repairing on request, and formatting the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.bundle import LOCK, PLAN
from ttbundle.verify.check import RECIPE, Findings, Mismatch, check
from ttbundle.verify.recipe import repair_recipe

_NO_SOURCE = Failure(
    "no source is left to restore it from",
    "Get the bundle again: `ttbundle build` from its spec, `ttbundle pull` or `ttbundle unpack`.",
)


@dataclass(frozen=True)
class Outcome:
    """What is wrong with a bundle now, and what a repair did."""

    findings: Findings
    repaired: Sequence[Mismatch] = ()
    failures: Mapping[Mismatch, Failure] = field(default_factory=dict)
    """Why each problem that is left could not be repaired."""

    @property
    def exit_code(self) -> int:
        """Return 0 if no problem is left, else the lowest exit code of the failed repairs, or 1 if none."""
        codes = [failure.exit_code for failure in self.failures.values()]
        return min(codes, default=1) if self.findings.problems else 0

    @property
    def _counts(self) -> dict[str, int]:
        return {part: report.checked for part, report in self.findings.reports.items()}

    def lines(self) -> Iterator[str]:
        """Yield the lines of the report. The last line is the bundle's digest."""
        findings, root = self.findings, self.findings.root
        for each in self.repaired:
            yield f"{'removed' if each.file.kind == 'extra' else 'restored':8} {each.shown(root)}"
        for each in findings.problems:
            why = f": {self.failures[each].message}" if each in self.failures else ""
            yield f"{each.file.kind:8} {each.shown(root)}{why}"
        yield from findings.notes
        counts = ", ".join(f"{part} {count:,}" for part, count in self._counts.items() if count)
        yield f"Files checked: {counts}. Differing: {len(findings.problems) or 'none'}."
        if self.failures:
            yield from dict.fromkeys(failure.hint for failure in self.failures.values() if failure.hint)
        elif findings.problems:
            yield "--repair restores them, and keeps a copy of your edits."
        yield findings.digest

    def to_json(self) -> dict[str, object]:
        """Return the report for `--json`."""
        findings = self.findings

        def row(each: Mismatch) -> dict[str, str]:
            why = {"reason": str(self.failures[each])} if each in self.failures else {}
            return {"part": each.part, "kind": each.file.kind, "path": each.shown(findings.root), **why}

        return {
            "bundle": findings.root,
            "ok": not findings.problems,
            "digest": findings.digest,
            "checked": self._counts,
            "problems": [*map(row, findings.problems)],
            "repaired": [*map(row, self.repaired)],
            "notes": findings.notes,
        }


def verify(folder: Path, environ: Mapping[str, str], *, repair: bool) -> Outcome:
    """Check a bundle, and with `repair` restore the files that the check named, and no others."""
    findings = check(folder, environ)
    if not repair:
        return Outcome(findings)
    tried: dict[Path, Mismatch] = {}
    failures: dict[Path, Failure] = {}
    # Restoring the plan or the interpreter can reveal more problems, so repeat until no new one appears.
    while True:
        fresh = [each for each in _repairable(findings) if each.file.path not in tried]
        failures |= _repair(findings, environ, fresh)
        if not fresh:
            break
        tried |= {each.file.path: each for each in fresh}
        findings = check(findings.root, environ, quick=True)
    left = {each.file.path: each for each in findings.problems}
    repaired = [each for path, each in tried.items() if path not in left]
    return Outcome(findings, repaired, {each: failures.get(path, _NO_SOURCE) for path, each in left.items()})


def _repairable(findings: Findings) -> list[Mismatch]:
    """Choose what to repair now: only the recipe while plan.json or bundle.lock is wrong, else everything."""
    of_recipe = [each for each in findings.problems if each.part == RECIPE]
    return of_recipe if any(each.file.name in (PLAN, LOCK) for each in of_recipe) else findings.problems


def _repair(
    findings: Findings, environ: Mapping[str, str], problems: Sequence[Mismatch]
) -> dict[Path, Failure]:
    """Repair every part, even if one fails, and return the Failure of each file that was not restored."""
    failures: dict[Path, Failure] = {}
    for name, part in {RECIPE: None, **{part.name: part for part in findings.parts}}.items():
        files = [each.file for each in problems if each.part == name]
        try:
            if part and findings.bundle:
                failures |= part.repair(findings.bundle, environ, files)
            else:
                repair_recipe(findings.root, findings.recipe, files)
        except Failure as failure:
            failures |= {file.path: failure for file in files}
    return failures
