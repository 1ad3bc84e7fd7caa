"""A cache of passed import checks. A pass stays valid if only packages that it did not use have changed.

Passes are kept in the store, so that a copied bundle is checked again on another host.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.records import read_record, write_record
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.packages.contents import read_contents
from ttbundle.runtime.packages.names import name_of

_FORMAT = 1
_ACTS_UNASKED = re.compile(r"\.pth$|\.so(\.|$)")
"""Files that take effect with no import: Python runs each .pth file, and any library may load a .so."""
_PLUGINS = re.compile(rb"^\s*\[(?!(console|gui)_scripts\])", re.MULTILINE)


def has_passed(bundle: Bundle, passes: Path) -> bool:
    """Tell whether the check passed for this bundle.lock, or last passed with the same relevant packages."""
    with suppress(OSError, Failure):
        if (passes / bundle.lock.digest).exists():
            return True
        if latest := max(passes.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime_ns, default=None):
            seen, asked_for = read_record(latest, _FORMAT, itemgetter("in_sight", "asked_for"))
            if _relevant_packages(bundle, asked_for) == seen:
                write_record(passes / bundle.lock.digest, _FORMAT, in_sight=seen, asked_for=asked_for)
                return True
    return False


def remember_pass(bundle: Bundle, passes: Path, asked_for: Collection[str]) -> None:
    """Record a pass, with the top-level modules and the distributions that the check looked for."""
    with suppress(OSError, Failure):  # With a read-only store, it is checked again next time.
        seen = _relevant_packages(bundle, asked_for)
        write_record(passes / bundle.lock.digest, _FORMAT, in_sight=seen, asked_for=sorted(asked_for))


def _relevant_packages(bundle: Bundle, asked_for: Collection[str]) -> str:
    """Return a digest of the packages that could have affected a check that looked for these names."""
    names, site = set(map(name_of, asked_for)), f"{bundle.lock.site_packages}/"
    trees = read_contents(bundle.venv)

    def matters(file: str) -> bool:
        if not file.startswith(site):
            return not file.startswith(("bin/", "share/"))
        if file.endswith(".dist-info/entry_points.txt"):
            return bool(_PLUGINS.search((bundle.venv / file).read_bytes()))
        module = file.removeprefix(site).partition("/")[0].partition(".")[0]
        return name_of(module) in names or bool(_ACTS_UNASKED.search(file))

    return digest_of(
        sorted(
            each.sha256
            for each in bundle.lock.packages
            if each.origin == "conda"
            or each.distribution in names
            or each.sha256 not in trees
            or any(map(matters, trees[each.sha256].files))
        )
    )
