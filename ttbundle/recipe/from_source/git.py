"""Fetching one folder of one commit, and no more: tt-metal's whole repository is gigabytes."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ttbundle.recipe.from_source.files import MEDIA, is_project, require_small
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage, Failure, NeedsNetwork
from ttbundle.runtime.base.programs import ProgramFailed, run
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.packages.store import Store
from ttbundle.spec.values import GitSource

_SETTINGS = (
    # The same commit must give the same files, whatever this user's settings are.
    *("core.autocrlf=false", "core.eol=lf", "core.hooksPath=/dev/null", "core.fsmonitor=false"),
    # Abort a transfer that has stalled for a minute.
    *("http.lowSpeedLimit=1", "http.lowSpeedTime=60", "gc.auto=0", "maintenance.auto=false"),
)
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
"""A git hook sets these variables, which would point our commands at the user's own repository."""
_LOCAL_SERVER = "git -c uploadpack.allowFilter=true -c uploadpack.allowAnySHA1InWant=true upload-pack"


def resolve(source: GitSource, store: Store) -> str:
    """Resolve a branch, a tag or an abbreviated hash to a full commit hash."""
    if re.fullmatch(r"[0-9a-f]{40}", source.ref):
        return source.ref
    with store.in_use() as scratch:
        repository, ref = _repository(source, scratch), source.ref
        listed = _git_remote(source, repository, "ls-remote", "origin", ref, f"{ref}^{{}}").splitlines()
        commits = {name: commit for commit, name in map(str.split, listed)}
        # An annotated tag is listed twice, and ^{} marks its commit.
        for name in (f"{ref}^{{}}", ref, f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if name in commits:
                return commits[name]
        if re.fullmatch(r"[0-9a-f]{7,39}", ref):
            # A server cannot resolve an abbreviated hash, so fetch the history, without its files.
            _git_remote(source, repository, "fetch", "--quiet", "--filter=tree:0", "--tags", "origin")
            with suppress(ProgramFailed):
                return _git(repository, "rev-parse", "--verify", f"{ref}^{{commit}}")
    raise _no_such(source, f"branch, tag or commit {ref}")


def check_out(source: GitSource, commit: str, scratch: Path) -> Path:
    """Check out the source's folder at `commit`, and return its path."""
    say(f"Fetching {source.folder or 'the files'} of {redact(source.url)}@{commit[:12]}")
    repository = _repository(source, scratch)
    try:
        _git_remote(
            source, repository, "fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", commit
        )
    except NeedsNetwork:
        _git_remote(
            source, repository, "ls-remote", "origin", "HEAD"
        )  # If this works, the commit is missing.
        raise _no_such(source, f"commit {commit}") from None
    try:
        names = _git(repository, "ls-tree", "-r", "--name-only", f"{commit}:{source.folder}").splitlines()
    except ProgramFailed:
        raise _no_such(source, f"folder {source.folder} at {commit[:12]}") from None
    require_small(redact(source.url), len(names), 0)
    patterns = [f"/{source.folder}/**" if source.folder else "/**"]
    if not is_project(names):
        patterns += [f"!*.{each}" for ending in MEDIA for each in (ending, ending.upper())]
    _git(repository, "sparse-checkout", "set", "--no-cone", *patterns)
    _git_remote(source, repository, "checkout", "--quiet", "--detach", commit)
    return repository / source.folder


def commit_of_checkout(folder: Path) -> str:
    """Return HEAD of the git checkout that tracks a folder, or "" if there is none or the folder is dirty."""
    with suppress(Failure):
        commit, _ = _git(folder, "rev-parse", "HEAD", "HEAD:./").split()
        if not _git(folder, "status", "--porcelain", "--", "."):
            return commit
    return ""


def _repository(source: GitSource, scratch: Path) -> Path:
    """Create an empty repository named after the URL, since a plain package is named after its folder."""
    name = re.sub(
        r"\W", "_", source.url.removesuffix("/.git").rstrip("/").rpartition("/")[2].removesuffix(".git")
    )
    repository = scratch / "git" / (name or "repository")
    repository.mkdir(parents=True)
    _git(repository, "init", "--quiet", "--template=")
    _git(repository, "remote", "add", "origin", source.url)
    if source.url.startswith("file:"):
        _git(repository, "config", "remote.origin.uploadpack", _LOCAL_SERVER)
    return repository


def _git_remote(source: GitSource, repository: Path, *arguments: str) -> str:
    """Run a git command that contacts the remote, and raise NeedsNetwork if it fails."""
    try:
        return _git(repository, *arguments)
    except ProgramFailed as failure:
        raise NeedsNetwork(
            f"cannot read {redact(source.url)}:\n{failure.output}",
            "Check the address and the network. A private one needs an ssh key or a credential helper.",
        ) from None


def _git(folder: Path, *arguments: str) -> str:
    if not shutil.which("git"):
        raise Failure(
            "a git+ source needs git, which is not on PATH",
            "Install git, or name a folder, an sdist or a wheel of that package.",
        )
    env = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    return run(["git", *settings, *arguments], cwd=folder, env=env).stdout.strip()


def _no_such(source: GitSource, what: str) -> Failure:
    return BadUsage(f"{redact(source.url)} has no {what}", "Fix the source: git+URL@REF[#subdirectory=DIR].")
