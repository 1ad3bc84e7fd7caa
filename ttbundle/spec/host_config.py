"""The host's config.toml, which names once the sources of the packages that are on no index."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.packages.names import ON_NO_INDEX, name_of
from ttbundle.spec.load import read_toml
from ttbundle.spec.paths import absolute_source
from ttbundle.spec.problems import InvalidSpec, Problem, near_miss
from ttbundle.spec.values import is_remote, wheel_source

FORMAT = 1


def config_path(environ: Mapping[str, str]) -> Path:
    """Return where this user's config.toml is, or would be."""
    home = Path("/", os.path.expanduser("~"), ".config")  # noqa: PTH111 - Path raises for a user with no home
    return Path(environ.get("XDG_CONFIG_HOME") or home, "ttbundle/config.toml").absolute()


def host_wheels(path: Path, wanted: set[str]) -> dict[str, str]:
    """Return the sources that the file gives for these packages, with their paths made absolute."""
    if not wanted or not os.path.isfile(path):  # noqa: PTH113 - Path raises in a home that we may not read
        return {}
    data = read_toml(path, FORMAT)
    problems = [
        Problem((key,), f"is not a setting{near_miss(key, ['wheels']) or '; sources go under [wheels]'}")
        for key in data
        if key not in ("format", "wheels")
    ]
    if not isinstance(table := data.get("wheels", {}), dict):
        problems.append(Problem(("wheels",), "must be a table"))
        table = {}
    sources = {}
    for key, text in table.items():
        try:
            source = _source(name_of(key), text, path.parent)
            if name_of(key) in wanted:
                if not is_remote(source) and not os.path.exists(source):  # noqa: PTH110
                    raise ValueError(f"names {source}, which does not exist")
                sources[name_of(key)] = source
        except ValueError as error:
            problems.append(Problem(("wheels", key), str(error)))
    if problems:
        raise InvalidSpec([Problem(each.key, each.message, str(path)) for each in problems], "config.toml")
    return sources


def _source(name: str, text: object, folder: Path) -> str:
    if name not in ON_NO_INDEX:
        hint = near_miss(name, ON_NO_INDEX) or "; name any other package in a spec's [packages.wheels]"
        raise ValueError(f"is not one of {', '.join(ON_NO_INDEX)}{hint}")
    if not isinstance(text, str) or not text.strip():
        raise ValueError("must be a path or an address, in quotes")
    return wheel_source(absolute_source(text, folder))
