"""Restoring the files that a check named, and no others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ttbundle.recipe import writer
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.locks import not_in_use
from ttbundle.runtime.base.ownership import save_aside
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, LOCK, PLAN, STAMP, Bundle
from ttbundle.runtime.install import install as install_bundle
from ttbundle.runtime.packages import install
from ttbundle.runtime.packages.contents import CONTENTS
from ttbundle.runtime.weights import assemble
from ttbundle.runtime.weights.local import copy_local
from ttbundle.runtime.weights.marker import MARKER
from ttbundle.verify.bytecode import is_cached
from ttbundle.verify.check import check
from ttbundle.verify.findings import Findings, Problem
from ttbundle.verify.regenerate import regenerate

_NO_SOURCE = Failure(
    "no source is left to restore it from",
    "Get the bundle again: `ttbundle build` from its spec, `ttbundle pull` or `ttbundle unpack`.",
)


@dataclass
class Repair:
    environ: Mapping[str, str]
    tried: list[Problem] = field(default_factory=list)
    failures: dict[Path, Failure] = field(default_factory=dict)

    def run(self, findings: Findings) -> Findings:
        """What is wrong afterwards. A mended plan or interpreter can bring more to light, hence the loop."""
        while fresh := self._untried(findings):
            self.tried += fresh
            if recipe := [each for each in fresh if each.part == "recipe"]:
                with self._noting(recipe):
                    self._recipe(findings, recipe)
            if findings.bundle:
                if packages := [each for each in fresh if each.part == "packages"]:
                    with self._noting(packages):
                        self._packages(findings, findings.bundle, packages)
                for problem in (each for each in fresh if each.part == "weights"):
                    with self._noting([problem]):
                        self._weights(findings, findings.bundle, problem)
            findings = check(findings.root, self.environ, every_shard=False)
        return findings

    def why_not(self, problem: Problem) -> Failure:
        return self.failures.get(problem.path, _NO_SOURCE)

    def _untried(self, findings: Findings) -> list[Problem]:
        tried = {each.path for each in self.tried}
        fresh = [each for each in findings.problems if each.path not in tried]
        # These two say what the rest should be, so nothing is restored by their word while they are wrong.
        if any(each.name in (PLAN, LOCK) for each in findings.of("recipe")):
            return [each for each in fresh if each.part == "recipe"]
        return fresh

    @contextmanager
    def _noting(self, problems: Sequence[Problem]) -> Iterator[None]:
        """One part that cannot be mended must not keep the others from it."""
        try:
            yield
        except Failure as failure:
            self.failures |= {each.path: failure for each in problems}

    def _recipe(self, findings: Findings, problems: Sequence[Problem]) -> None:
        root, recorded = findings.root, findings.recipe
        made = regenerate(
            root, {each.name: recorded[each.name] for each in problems if each.name in recorded}
        )
        unwanted = [each.name for each in problems if each.name not in recorded]
        with writer.opened(root):
            _clear(root, unwanted, list(made), root)
            for name, data in made.items():
                write_atomic(root / name, data, 0o755 if name in writer.PROGRAMS else 0o644)
        if findings.bundle and any(map(is_cached, unwanted)):
            install.compile_launcher(findings.bundle)

    def _packages(self, findings: Findings, bundle: Bundle, problems: Sequence[Problem]) -> None:
        venv, record = bundle.venv, findings.packages
        if record is None:
            raise Failure(
                f"without {venv / CONTENTS}, your edits cannot be told from the packages' own files",
                f"Move {venv} away, and run install.sh.",
            )
        if any(each.name == STAMP for each in problems):
            install_bundle(bundle.root, self.environ, venv)
            return
        names = [*(each.name for each in problems), *findings.bytecode]
        recorded = [name for name in names if name in record.files or name in record.links]
        with not_in_use(venv):
            _clear(venv, sorted({*names} - {*recorded}), recorded, venv.parent)
        if recorded:
            install.restore(bundle, self.environ, recorded)

    def _weights(self, findings: Findings, bundle: Bundle, problem: Problem) -> None:
        folder = problem.folder
        if problem.name != MARKER:
            assemble.repair(bundle, folder, [problem.name], self.environ)
        elif folder != bundle.root / LOCAL_WEIGHTS:
            for profile in bundle.plan.profiles.values():
                assemble.assemble(bundle, profile, self.environ, has_client=True)
        elif [each for each in findings.problems if each.folder == folder] == [problem]:
            copy_local(folder, folder)


def _clear(folder: Path, unwanted: Sequence[str], replaced: Sequence[str], home: Path) -> None:
    """Save what is there under these names. Then remove `unwanted`, and any folder in a file's place."""
    paths = {name: folder / name for name in (*unwanted, *replaced)}
    edited = [name for name, path in paths.items() if path.is_file() or path.is_symlink()]
    save_aside(folder, [name for name in edited if not is_cached(name)], home)
    for name in unwanted:
        paths[name].unlink(missing_ok=True)
        with suppress(OSError):  # Even an empty folder can be imported.
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()
    for name in replaced:
        if paths[name].is_dir() and not paths[name].is_symlink():
            paths[name].rmdir()
