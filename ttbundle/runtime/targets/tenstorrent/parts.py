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
from ttbundle.runtime.targets.tenstorrent import sfpi, sfpi_install
from ttbundle.runtime.targets.tenstorrent.caches import OWN, RECORD, Cache, caches_in, caches_in_use, files_in
from ttbundle.runtime.targets.tenstorrent.host import Host
from ttbundle.runtime.targets.tenstorrent.library import find_ttnn
from ttbundle.runtime.targets.tenstorrent.settings import CACHE_PATHS

_LITTER = (".log", ".tmp")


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
        bases = [bundle.root / OWN, bundle.state / OWN]
        bases += [Path(given).expanduser().resolve() for given in map(environ.get, CACHE_PATHS) if given][:1]
        count, wrong = 0, []
        for cache in (each for base in dict.fromkeys(bases) for each in caches_in(base)):
            sizes = cache.record()["tensors"]
            # The names come from the disk, since a record may be a stranger's.
            listed = {name: status for name, status in files_in(cache.tensors).items() if name in sizes}
            count += len(listed)
            wrong += [
                Difference("changed", cache.tensors, name, None)
                for name, status in listed.items()
                if status.st_size != sizes[name]
            ]
        return Report(count, wrong)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        for each in differences:  # The next boot converts it again.
            remove_files(each.folder, [each.name])
        return {}

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        for profile, used in caches_in_use(bundle, environ).items():
            both = (used, Cache(bundle.root / OWN / used.folder.name))
            if (cache := next((each for each in both if each.record()["booted"]), None)) is None:
                say(f"Profile {profile} has not finished a boot on a card, so it has no warm caches to pack")
                continue
            path, sizes = f"{OWN}/{cache.folder.name}", cache.record()["tensors"]
            whole = [name for name, entry in walk(cache.tensors) if sizes.get(name) == entry.stat().st_size]
            names = [RECORD, *(f"tensors/{name}" for name in whole)]
            yield Listing.of(path, cache.folder, dict.fromkeys(names, ""))
            kernels = scan(cache.kernels)
            files = {name: file for name, file in kernels.files.items() if not name.endswith(_LITTER)}
            yield Listing(f"{path}/kernels", cache.kernels, Tree(files, kernels.links))

    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> AbstractContextManager[Incoming]:
        incoming: dict[str, Sequence[str] | None] = {}
        for path in _folders_in(OWN, digests):
            old = Cache(root / path)
            lock = old.folder.with_name(".locks") / f"{old.folder.name}.use"
            # A warm one has the same tensors, and kernels that were compiled for this user's paths.
            kept = old.record()["booted"] or (lock.exists() and is_locked(lock))
            theirs = [
                name
                for name, _ in walk(old.folder)
                if name.split("/")[0] not in (RECORD, "tensors", "kernels")
            ]
            incoming[path] = None if kept else theirs
        return nullcontext(incoming)


def _folders_in(top: str, digests: Mapping[str, str]) -> list[str]:
    return sorted({f"{top}/{name.partition('/')[0]}" for name in below(top, digests) if "/" in name})
