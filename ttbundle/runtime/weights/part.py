"""The weights as a part of the bundle: the local copy, and each folder laid out from a source."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.locks import is_in_use, not_in_use
from ttbundle.runtime.base.ownership import not_ours
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle, state_of
from ttbundle.runtime.bundle.parts import Difference, Incoming, Listing, Part, Report, below
from ttbundle.runtime.weights import assemble
from ttbundle.runtime.weights.checks import missing_layers
from ttbundle.runtime.weights.folders import (
    COMMITS,
    FOLDERS,
    MODEL_DIR,
    places,
    prepared_folders,
    side_folder,
)
from ttbundle.runtime.weights.local import local_marker
from ttbundle.runtime.weights.marker import (
    MARKER,
    MEMOS,
    Digests,
    files_in,
    hash_files,
    read_marker,
    weights_lock,
)
from ttbundle.runtime.weights.prepare import ensure

_COMMITS = f"{MEMOS}/{COMMITS}.json"
"""The memo of each branch's commit. It is packed with the weights, since the commit selects their folder."""
_UNCONFIRMED = NeedsNetwork(
    "these files came from a Hub cache, and the Hub has not confirmed them",
    "Try again where the Hub can be reached, or delete that folder if it is no longer served.",
)


class WeightsPart(Part):
    """Each folder is compared with its marker, and local weights with the plan."""

    name = "weights"
    folder = LOCAL_WEIGHTS
    option = "weights"

    def check(self, bundle: Bundle, environ: Mapping[str, str], *, quick: bool) -> Report:
        expected, found = _expected(bundle), []
        notes = [] if expected else ["The weights are not fetched."]
        for folder, digests in expected.items():
            hashes = _known_intact(bundle.state, folder) if quick else {}
            hashes |= hash_files(folder, [n for n in digests if n not in hashes and (folder / n).is_file()])
            found += [
                Difference("changed", folder, name, hashes[name])
                if name in hashes
                else Difference.at(folder, name)
                for name, sha256 in digests.items()
                if hashes.get(name) != sha256
            ]
            found += [
                Difference.at(folder, name, extra=True) for name in files_in(folder) if name not in digests
            ]
            with suppress(Failure):  # 0.1.0 omitted layers. A damaged modules.json is reported above.
                found += [
                    Difference("missing", folder, f"{n}/", None) for n in missing_layers(folder, digests)
                ]
            marker = read_marker(folder)
            if folder.is_dir() and (marker is None or marker.digests != digests):
                found.append(Difference.at(folder, MARKER))
            elif marker and marker.from_cache_alone:
                found.append(Difference.at(folder, MARKER)._replace(kind="unconfirmed"))
            elif marker and not marker.confirmed:
                notes.append(
                    f"{folder.name}/ is not confirmed to be all of its commit, so a layer or a template may "
                    "be missing. Build the bundle again, and start it where the Hub can be reached."
                )
        for base in dict.fromkeys((bundle.state, bundle.root)):
            unmarked = (each for pattern in FOLDERS for each in sorted(base.glob(pattern)))
            found += [
                Difference.at(each, MARKER) for each in unmarked if each not in expected and files_in(each)
            ]
        return Report(sum(map(len, expected.values())), found, notes)

    def repair(
        self, bundle: Bundle, environ: Mapping[str, str], differences: Sequence[Difference]
    ) -> Mapping[Path, Failure]:
        failures: dict[Path, Failure] = {
            each.path: _UNCONFIRMED for each in differences if each.kind == "unconfirmed"
        }
        for each in differences:
            try:
                if each.name != MARKER and not each.name.endswith("/"):
                    assemble.repair(bundle, each.folder, [each.name], environ)
                elif each.folder != bundle.root / LOCAL_WEIGHTS:
                    for profile in bundle.plan.profiles.values():
                        assemble.assemble(bundle, profile, environ, has_client=True)
                elif each.name == MARKER and sum(other.folder == each.folder for other in differences) == 1:
                    local_marker(each.folder, bundle.plan.weights.files).write(each.folder)
            except Failure as failure:
                failures[each.path] = failure
        return failures

    def listings(self, bundle: Bundle, environ: Mapping[str, str], report: Report) -> Iterator[Listing]:
        folders = [bundle.root / LOCAL_WEIGHTS] if bundle.plan.weights.files else []
        for profile in bundle.plan.profiles.values():
            if not all(place.marker for place in places(bundle, profile, environ)):
                ensure(bundle, profile, environ)
            folders += [place.folder for place in places(bundle, profile, environ)]
        expected = _expected(bundle)
        for folder in dict.fromkeys(folders):
            is_copy = folder.name != LOCAL_WEIGHTS and expected[folder] == bundle.plan.weights.files
            if is_copy and not report.differences:
                continue  # The first start copies it from weights/ again.
            yield Listing.of(folder.name, folder, {**expected[folder], MARKER: ""}, weights="")
        for base in (bundle.root, bundle.state):
            yield Listing.of("", base, {_COMMITS: ""})

    @contextmanager
    def receiving(
        self, root: Path, environ: Mapping[str, str], digests: Mapping[str, str]
    ) -> Iterator[Incoming]:
        tops = map(Path, {path.partition("/")[0] for path in digests})
        names = sorted(str(top) for top in tops if any(map(top.match, (LOCAL_WEIGHTS, *FOLDERS))))
        incoming: dict[str, Sequence[str] | None] = {_COMMITS: ()} if _COMMITS in digests else {}
        in_use = []
        with ExitStack() as locks:
            if (root / MEMOS / "lock").exists():
                locks.enter_context(weights_lock(root))
            for name in names:
                incoming[name] = _displaced(root / name, below(name, digests))
                if incoming[name] is not None and not is_in_use(root / name):
                    locks.enter_context(not_in_use(root / name))
                elif incoming[name] is not None:
                    in_use.append(name)
            yield incoming
        # Without this memo, the first start would read all the weights again.
        for name in names if state_of(root, environ) == root.resolve() else ():
            if name not in in_use and (marker := read_marker(root / name)):
                checked = {file: sha256 for file, sha256 in below(name, digests).items() if file != MARKER}
                Digests.of(root, root / name, marker).remember(checked)

    def beside(self, root: Path, arrived: Path) -> str | None:
        new, old = read_marker(arrived), read_marker(root / arrived.name)
        if arrived.name == MODEL_DIR and new and old and new.identity != old.identity:
            return side_folder(new.identity)
        return None


def _expected(bundle: Bundle) -> dict[Path, Mapping[str, str]]:
    expected: dict[Path, Mapping[str, str]] = {
        folder: marker.digests for folder, marker in prepared_folders(bundle).items()
    }
    if bundle.plan.weights.files:
        expected[bundle.root / LOCAL_WEIGHTS] = bundle.plan.weights.files
    return expected


def _known_intact(state: Path, folder: Path) -> dict[str, str]:
    """Return the digests of the files that are known to be intact without reading the large ones."""
    if (marker := read_marker(folder)) is None:
        return {}
    return dict(Digests.of(state, folder, marker).hash_small().items() & marker.digests.items())


def _displaced(folder: Path, brought: Mapping[str, str]) -> list[str] | None:
    """List the files lost by replacing a folder, or return None if it already equals the archive's copy."""
    names, known, marker = files_in(folder), _known_intact(folder.parent, folder), read_marker(folder)
    if marker and {*names, MARKER} == brought.keys() and not not_ours(folder, brought, brought, known=known):
        return None
    # The Hub still has its files, but local weights may be the only copy.
    replaceable = marker.digests if marker and folder.name != LOCAL_WEIGHTS else {}
    return not_ours(folder, names, replaceable, brought, known=known)
