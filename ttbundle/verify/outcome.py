"""`ttbundle verify`, and how its result reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.verify.check import check
from ttbundle.verify.findings import Findings, Problem


@dataclass(frozen=True)
class Outcome:
    findings: Findings
    repaired: Sequence[Problem] = ()
    failures: Mapping[Problem, Failure] = field(default_factory=dict)
    """Why each problem that is left could not be repaired."""

    @property
    def exit_code(self) -> int:
        codes = [failure.exit_code for failure in self.failures.values()]
        return min(codes, default=1) if self.findings.problems else 0

    def lines(self) -> Iterator[str]:
        findings, root = self.findings, self.findings.root
        for each in self.repaired:
            yield f"{'removed' if each.kind == 'extra' else 'restored':8} {each.shown(root)}"
        for each in findings.problems:
            why = f": {self.failures[each].message}" if each in self.failures else ""
            yield f"{each.kind:8} {each.shown(root)}{why}"
        yield from findings.notes
        counts = ", ".join(f"{part} {count:,}" for part, count in findings.counts.items() if count)
        yield f"Files checked: {counts}. Differing: {len(findings.problems) or 'none'}."
        if self.failures:
            yield from dict.fromkeys(failure.hint for failure in self.failures.values() if failure.hint)
        elif findings.problems:
            yield "--repair restores them, and keeps a copy of your edits."
        yield findings.digest

    def to_json(self) -> dict[str, object]:
        findings = self.findings

        def row(problem: Problem) -> dict[str, str]:
            why = {"reason": str(self.failures[problem])} if problem in self.failures else {}
            return {"part": problem.part, "kind": problem.kind, "path": problem.shown(findings.root), **why}

        return {
            "bundle": findings.root,
            "ok": not findings.problems,
            "digest": findings.digest,
            "checked": findings.counts,
            "problems": [*map(row, findings.problems)],
            "repaired": [*map(row, self.repaired)],
            "notes": findings.notes,
        }


def verify(folder: Path, environ: Mapping[str, str], *, repair: bool) -> Outcome:
    findings = check(folder, environ)
    if repair and findings.bundle:
        from ttbundle.runtime.packages.install import clear_leftovers

        clear_leftovers(findings.bundle.venv)
    if not (repair and findings.problems):
        return Outcome(findings)
    from ttbundle.verify.repair import Repair

    attempt = Repair(environ)
    after = attempt.run(findings)
    left = {each.path for each in after.problems}
    repaired = [each for each in attempt.tried if each.path not in left]
    return Outcome(after, repaired, {each: attempt.why_not(each) for each in after.problems})
