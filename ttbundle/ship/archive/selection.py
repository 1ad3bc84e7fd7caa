"""Choosing what goes into an archive. Files are included from their records, never by excluding others."""

import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.hashes import sha256_files
from ttbundle.runtime.base.secrets import contains_secret, is_secret_file
from ttbundle.runtime.base.tree import File, Tree
from ttbundle.runtime.bundle import LOCAL_LORA, PROGRAMS, Bundle
from ttbundle.runtime.bundle.code import is_litter
from ttbundle.runtime.bundle.parts import Listing
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES
from ttbundle.ship.archive.layout import FILE, FOLDER, LINK, PRIVATE, PROGRAM, SHARED, Member, is_shared_shard
from ttbundle.verify.check import RECIPE, Findings, Mismatch


@dataclass
class Selection:
    """The members of an archive, by their paths in it."""

    members: dict[str, Member] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """The path on disk of each file, by its path in the archive."""
    edits: list[Mismatch] = field(default_factory=list)

    def add(self, listing: Listing) -> None:
        """Add a folder's files, in place of any that have the same paths."""
        prefix, folder = listing.path and f"{listing.path}/", str(listing.folder)
        for name, file in sorted(listing.tree.files.items()):
            path = prefix + name
            self.sources[path] = f"{folder}/{name}"
            kind = PRIVATE if _is_private(listing, name) else PROGRAM if file.executable else FILE
            self.members[path] = Member(kind, path, file.size, file.sha256)
        for name, target in sorted(listing.tree.links.items()):
            self.members[prefix + name] = Member(LINK, prefix + name, 0, target)

    def keep_edit(self, listing: Listing, problem: Mismatch) -> None:
        """Pack a file as it was edited. Skip an added secret or log, and refuse any other secret."""
        file, path = problem.file, str(Path(listing.path, problem.file.name))
        self.members.pop(path, None)
        is_plain = file.path.is_file() and not file.path.is_symlink()
        names = file.name.removeprefix(".ttbundle/").split("/")
        if file.kind == "extra" and ((is_plain and is_secret_file(file.path)) or any(map(is_litter, names))):
            say(f"Leaving out {path}, which may be a secret or a log")
            return
        if is_plain and contains_secret(file.path):
            raise BadUsage(f"{file.path} contains what looks like a secret", "Take it out, and pack again.")
        self.edits.append(problem)
        if is_plain:
            status = file.path.stat()
            edited = File(file.found or "", status.st_size, bool(status.st_mode & 0o100))
            self.add(listing._replace(tree=Tree({file.name: edited})))
        elif file.path.is_symlink():
            self.add(listing._replace(tree=Tree(links={file.name: str(file.path.readlink())})))

    def in_order(self) -> Iterator[Member]:
        """Yield the members with every hash filled in, and each folder before what is in it."""
        unhashed = [path for path, member in self.members.items() if not member.value]
        hashes = dict(zip(unhashed, sha256_files([self.sources[path] for path in unhashed]), strict=True))
        folders, shards = set[str](), dict[tuple[str, str, int], str]()
        # run.sh is last, so that a partial extraction by plain tar cannot be started.
        for path in sorted(self.members, key=lambda path: path == "run.sh"):
            member = self.members[path]
            if path in hashes:
                member = member._replace(value=hashes[path])
            for folder in accumulate(path.split("/")[:-1], "{}/{}".format):
                if folder not in folders:
                    folders.add(folder)
                    yield Member(FOLDER, folder)
            if member.kind == FILE and is_shared_shard(path):
                # Plain tar extracts SHARED as a hard link, so use it only for shards that share an inode.
                inode = Path(self.sources[path]).stat().st_ino
                first = shards.setdefault((path.partition("/")[2], member.value, inode), path)
                member = member if first == path else Member(SHARED, path, 0, first)
            yield member


def _is_private(listing: Listing, name: str) -> bool:
    """Tell whether a file is a weights file that other users cannot read, by its mode or its folder's."""
    if listing.weights is None or not name.startswith(listing.weights):
        return False
    file, folder = listing.folder / name, listing.folder / listing.weights
    return not (file.stat().st_mode & stat.S_IROTH and folder.stat().st_mode & stat.S_IXOTH)


def select(
    findings: Findings, bundle: Bundle, environ: Mapping[str, str], options: Collection[str]
) -> Selection:
    """Select the recipe's files, and those of each part that `pack`'s options include."""
    recipe = Listing.of("", bundle.root, {RECIPE_FILES: "", **findings.recipe}, f"{LOCAL_LORA}/")
    files = {name: file._replace(executable=name in PROGRAMS) for name, file in recipe.tree.files.items()}
    listings = {RECIPE: [recipe._replace(tree=Tree(files))]}
    for part in findings.parts:
        if part.option is None or part.option in options:
            listings[part.name] = list(part.listings(bundle, environ, findings.reports[part.name]))
    chosen, by_folder = Selection(), {}
    for name, of_part in listings.items():
        for listing in of_part:
            chosen.add(listing)
            by_folder[name, listing.folder] = listing
    for problem in findings.problems:
        if (place := (problem.part, problem.file.folder)) in by_folder:
            chosen.keep_edit(by_folder[place], problem)
    return chosen
