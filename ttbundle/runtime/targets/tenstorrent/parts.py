"""SFPI and the caches, as the parts that this target adds to a bundle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.locks import is_locked
from ttbundle.runtime.base.ownership import not_ours, remove_files
from ttbundle.runtime.base.tree import Tree, scan, walk
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.parts import Difference, Incoming, Listing, Part, Report, below
from ttbundle.runtime.targets.tenstorrent import kernels, sfpi, sfpi_install, tensors
from ttbundle.runtime.targets.tenstorrent.caches import (
    OWN,
    RECORD,
    Cache,
    caches_in,
    caches_in_use,
    files_in,
    shared_base,
)
from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.library import find_ttnn


class Sfpi(Part):
    """Each release in `sfpi/` is compared with the record that its install wrote."""

    name = folder = "sfpi"

    def _releases(self, bundle: Bundle) -> dict[Path, Tree | None]:
        folders = sorted((bundle.root / self.folder).glob("[!.]*"))
        return {each: sfpi_install.read_record(each) for each in folders if each.is_dir()}

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        releases = self._releases(bundle)
        recorded = {release: tree for release, tree in releases.items() if tree}
        return Report(
            sum(len(tree.files) + len(tree.links) for tree in recorded.values()),
            [each for release, tree in recorded.items() for each in sfpi_install.differences(release, tree)],
            [
                f"SFPI {each.name} has no record, and was not checked."
                for each in releases
                if each not in recorded
            ],
        )

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        if differences and (ttnn := find_ttnn(bundle)) and (release := sfpi.wanted(ttnn)):
            host = Host.of(environ)
            if problem := sfpi_install.install(bundle, release, host, environ, again=True):
                raise Failure(problem, release.remedy(host))
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        for release, tree in self._releases(bundle).items():
            path = f"{self.folder}/{release.name}"
            yield Listing(path, release, tree or scan(release))
            yield Listing.of(path, release, {sfpi_install.RECORD: ""})

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        incoming: dict[str, Sequence[str] | None] = {}
        for path in _folders_in(self.folder, digests):
            old, brought = root / path, below(path, digests)
            theirs = not_ours(old, sfpi_install.edits_in(old), brought)
            whole = all((old / name).exists() for name in brought) and not not_ours(old, brought, brought)
            incoming[path] = None if whole and not theirs else theirs
        return nullcontext(incoming)


class Caches(Part):
    """Each cache's tensors are compared with its record. ttnn checks the kernels itself."""

    name = "caches"
    option = "warm"

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        bases = dict.fromkeys(filter(None, (bundle.root / OWN, bundle.state / OWN, shared_base(environ))))
        checked, wrong = 0, []
        for cache in (cache for base in bases for cache in caches_in(base)):
            # A record may come from a stranger, so its names are never joined to a path.
            present = sorted(files_in(cache.tensors).keys() & cache.record()["tensors"].keys())
            whole = tensors.intact(cache, quick=quick)
            checked += len(present)
            wrong += [
                Difference("changed", cache.tensors, name, None) for name in present if name not in whole
            ]
        return Report(checked, wrong)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        for each in differences:  # The next boot converts it again.
            remove_files(each.folder, [each.name])
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        warm: dict[Cache, set[str]] = {}
        for profile, used in caches_in_use(bundle, environ).items():
            converted, compiled = (_booted(cache, bundle) for cache in used)
            if converted:
                warm.setdefault(converted, set()).update(f"tensors/{n}" for n in tensors.intact(converted))
            else:
                say(f"Profile {profile} has not finished a boot on a card, so it has no warm tensors to pack")
            if compiled:
                warm.setdefault(compiled, set()).update(kernels.finished_files(compiled))
        for cache, names in warm.items():
            wanted = [RECORD, *sorted(name for name in names if not name.endswith(".log"))]
            yield Listing.of(f"{OWN}/{cache.folder.name}", cache.folder, dict.fromkeys(wanted, ""))

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        incoming: dict[str, Sequence[str] | None] = {}
        for path in _folders_in(OWN, digests):
            old = Cache(root / path)
            record, lock, ours = old.record(), old.lock_path("use"), set(old.own_files())
            # Warm tensors are the same as the archive's, but a new version may have come with new kernels.
            kept = (record["booted"] and "kernels" not in record) or (lock.exists() and is_locked(lock))
            incoming[path] = None if kept else [name for name, _ in walk(old.folder) if name not in ours]
        return nullcontext(incoming)


def _booted(cache: Cache, bundle: Bundle) -> Cache | None:
    """Return a cache that has been filled, or else its like that came inside the folder."""
    both = (cache, Cache(bundle.root / OWN / cache.folder.name))
    return next((each for each in both if each.record()["booted"]), None)


def _folders_in(top: str, digests: Mapping[str, str]) -> list[str]:
    return sorted({f"{top}/{name.partition('/')[0]}" for name in below(top, digests) if "/" in name})
