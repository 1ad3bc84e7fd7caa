"""The address of a package in git, as people write it."""

from __future__ import annotations

import re
from typing import NamedTuple

from ttbundle.runtime.base.files import stays_inside

_GIT = re.compile(
    r"git\+(?P<url>(?:https?|ssh|file)://[^/\x00- ]*/[^@#\x00-\x1f]+)"
    r"(?:@(?P<ref>\w[\w.+/-]*))?(?:#subdirectory=(?P<folder>[\w./ -]+))?"
)


class GitSource(NamedTuple):
    """One folder of a git repository, at a branch, a tag or a commit."""

    url: str
    ref: str
    folder: str


def is_git(source: str) -> bool:
    """Whether a source is meant as a git address, which `parse_git` may still refuse."""
    return source.startswith("git+")


def parse_git(source: str) -> GitSource:
    """Split `git+URL[@REF][#subdirectory=DIR]`, or raise a ValueError that continues a sentence."""
    if not (match := _GIT.fullmatch(source.strip())):
        raise ValueError("must be git+URL@REF[#subdirectory=DIR], with an https, ssh or file URL")
    folder = (match["folder"] or "").removeprefix("./").strip("/")
    if folder and not stays_inside(folder):
        raise ValueError("must name a subdirectory inside the repository")
    return GitSource(match["url"], match["ref"] or "HEAD", folder)
