"""What goes into an archive. It is a list of what belongs, never a folder less what does not."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ttbundle.recipe.writer import PROGRAMS
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.tree import Tree, walk
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.bundle.recipe_files import RECIPE_FILES
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import launch_of
from ttbundle.runtime.packages.bytecode import bytecode_name
from ttbundle.runtime.targets.tenstorrent import caches
from ttbundle.runtime.targets.tenstorrent.cache_key import cache_key
from ttbundle.runtime.weights import notes
from ttbundle.runtime.weights.folders import COMMITS, places
from ttbundle.runtime.weights.marker import MARKER
from ttbundle.ship.archive.manifest import FILE, FOLDER, LINK, PROGRAM, SHARED, Entry, is_shared_shard
from ttbundle.verify.check import SFPI
from ttbundle.verify.findings import Findings, Problem

_MODEL_INFO = ".cache/vllm/modelinfos"
_LITTER = re.compile(r"(\.log(\.\d+)?|\.tmp|nohup\.out)$")
_SECRET = re.compile(r"(^|/)(\.|(\w+[_-])?tokens?(\.txt)?$)|\.(pem|key|env)$")
"""Among the files that a user added: .env, .git/ and the like."""


@dataclass
class Selection:
    entries: dict[str, Entry] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """Where each file lies now."""
    edits: list[Problem] = field(default_factory=list)

    def add(self, path: str, source: Path, sha256: str = "", *, program: bool | None = None) -> None:
        status = source.stat()
        kind = PROGRAM if (status.st_mode & 0o100 if program is None else program) else FILE
        self.entries[path], self.sources[path] = Entry(kind, path, status.st_size, sha256), str(source)

    def add_folder(self, path: str, folder: Path) -> None:
        for name, entry in walk(folder):
            if entry.is_symlink():
                self.entries[f"{path}/{name}"] = Entry(LINK, f"{path}/{name}", 0, os.readlink(entry))  # noqa: PTH115
            elif entry.is_file() and not _LITTER.search(name):
                self.add(f"{path}/{name}", folder / name)

    def keep_edit(self, prefix: str, problem: Problem) -> None:
        path = prefix + problem.name
        self.entries.pop(path, None)
        name = problem.name.removeprefix(".ttbundle/")
        if problem.kind == "extra" and (_SECRET.search(name) or _LITTER.search(name)):
            say(f"Leaving out {path}, which may be a secret or a log")
            return
        self.edits.append(problem)
        if problem.path.is_file() and not problem.path.is_symlink():
            self.add(path, problem.path, problem.found or "")
        elif problem.path.is_symlink():
            self.entries[path] = Entry(LINK, path, 0, str(problem.path.readlink()))

    def in_order(self) -> Iterator[Entry]:
        """With every hash filled in, and each folder before what is in it."""
        unhashed = [path for path, entry in self.entries.items() if entry.kind != LINK and not entry.value]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            hashes = dict(
                zip(unhashed, pool.map(sha256_file, map(self.sources.__getitem__, unhashed)), strict=True)
            )
        folders, shards = {""}, dict[tuple[str, str], str]()
        # run.sh is last, so that what plain tar leaves of half an archive cannot be started.
        for path in sorted(self.entries, key=lambda path: path == "run.sh"):
            entry = self.entries[path]
            if path in hashes:
                entry = entry._replace(value=hashes[path])
            if (parent := path.rpartition("/")[0]) not in folders:
                for folder in (*map(str, list(Path(parent).parents)[-2::-1]), parent):
                    if folder not in folders:
                        folders.add(folder)
                        yield Entry(FOLDER, folder)
            if entry.kind == FILE and is_shared_shard(path):
                first = shards.setdefault((path.partition("/")[2], entry.value), path)
                entry = entry if first == path else Entry(SHARED, path, 0, first)
            yield entry


def select(
    findings: Findings, bundle: Bundle, environ: Mapping[str, str], *, weights: bool, warm: bool
) -> Selection:
    chosen = Selection()
    _add_recipe(chosen, findings, bundle)
    _add_packages(chosen, findings, bundle)
    for release in sorted((bundle.root / SFPI).glob("[!.]*")):
        chosen.add_folder(f"{SFPI}/{release.name}", release)
    for base in (bundle.root, bundle.state):
        for path in sorted((base / _MODEL_INFO).glob("[!.]*.json")):
            chosen.add(f"{_MODEL_INFO}/{path.name}", path, program=False)
    if weights:
        _add_weights(chosen, findings, bundle, environ)
    if warm:
        _add_caches(chosen, bundle, environ)
    return chosen


def _add_recipe(chosen: Selection, findings: Findings, bundle: Bundle) -> None:
    root, edited = bundle.root, {problem.name for problem in findings.of("recipe")}
    chosen.add(RECIPE_FILES, root / RECIPE_FILES, program=False)
    for name, sha256 in findings.recipe.items():
        if name not in edited:
            chosen.add(name, root / name, sha256, program=name in PROGRAMS)
            compiled = bytecode_name(name, bundle.lock.request.python)
            # The install compiled these. Other bytecode names the folder that it was imported from.
            if name.startswith(".ttbundle/") and name.endswith(".py") and (root / compiled).is_file():
                chosen.add(compiled, root / compiled, program=False)
    for problem in findings.of("recipe"):
        chosen.keep_edit("", problem)


def _add_packages(chosen: Selection, findings: Findings, bundle: Bundle) -> None:
    venv, record = str(bundle.venv), findings.packages or Tree()
    chosen.add_folder("venv/.ttbundle", bundle.venv / ".ttbundle")
    for name, file in sorted(record.files.items()):
        path = f"venv/{name}"
        chosen.entries[path] = Entry(PROGRAM if file.executable else FILE, path, file.size, file.sha256)
        chosen.sources[path] = f"{venv}/{name}"
    for name, target in sorted(record.links.items()):
        chosen.entries[f"venv/{name}"] = Entry(LINK, f"venv/{name}", 0, target)
    for name in findings.bytecode:
        chosen.entries.pop(f"venv/{name}", None)
    for problem in findings.of("packages"):
        chosen.keep_edit("venv/", problem)


def _add_weights(chosen: Selection, findings: Findings, bundle: Bundle, environ: Mapping[str, str]) -> None:
    folders = [bundle.root / LOCAL_WEIGHTS] if bundle.plan.weights.files else []
    for profile in bundle.plan.profiles.values():
        folders += [place.folder for place in places(bundle, profile, environ) if place.marker]
    for folder in dict.fromkeys(folders):
        edits = {problem.name: problem for problem in findings.problems if problem.folder == folder}
        for name, sha256 in {**findings.weights[folder], MARKER: ""}.items():
            if name not in edits:
                chosen.add(f"{folder.name}/{name}", folder / name, sha256, program=False)
        for problem in edits.values():
            chosen.keep_edit(f"{folder.name}/", problem)
    commits = f"{notes.FOLDER}/{COMMITS}.json"
    for base in (bundle.root, bundle.state):
        # Which commit a branch named decides which folder holds its weights.
        if (base / commits).is_file():
            chosen.add(commits, base / commits, program=False)


def _add_caches(chosen: Selection, bundle: Bundle, environ: Mapping[str, str]) -> None:
    meshed = [name for name, profile in bundle.plan.profiles.items() if profile.mesh]
    if not meshed:
        say(f"{bundle.plan.name} has no tensor or kernel caches, so --warm adds nothing")
    for profile in meshed:
        launch = launch_of(bundle, environ, Options(profile=profile))
        key = cache_key(launch)
        both = (caches.Cache(base / key) for base in (caches.base_of(launch), bundle.root / caches.OWN))
        if (cache := next((each for each in both if each.record()["booted"]), None)) is None:
            say(f"Profile {profile} has not finished a boot on a card, so it has no warm caches to pack")
            continue
        path, vouched = f"{caches.OWN}/{key}", cache.record()["tensors"]
        for name, status in sorted(caches.files_in(cache.tensors).items()):
            if vouched.get(name) == status.st_size:
                chosen.add(f"{path}/tensors/{name}", cache.tensors / name, program=False)
        chosen.add_folder(f"{path}/kernels", cache.kernels)
        chosen.add(f"{path}/{caches.RECORD}", cache.folder / caches.RECORD, program=False)
