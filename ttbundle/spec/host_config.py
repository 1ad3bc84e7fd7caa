"""The user's config.toml, which gives every spec the sources of the packages that are on no index."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from ttbundle.runtime.base.host import home
from ttbundle.runtime.packages.names import ON_NO_INDEX, name_of
from ttbundle.spec.load import read_toml
from ttbundle.spec.paths import absolute_source
from ttbundle.spec.problems import InvalidSpec, Problem, from_validation, near_miss
from ttbundle.spec.schema import Section
from ttbundle.spec.values import WheelSource, is_remote

FORMAT = 1


def _on_no_index(text: str) -> str:
    if (name := name_of(text)) not in ON_NO_INDEX:
        hint = near_miss(name, ON_NO_INDEX) or "; name any other package in a spec's [packages.wheels]"
        raise ValueError(f"is not one of {', '.join(ON_NO_INDEX)}{hint}")
    return name


class _Config(Section):
    format: int = FORMAT
    wheels: dict[Annotated[str, AfterValidator(_on_no_index)], WheelSource] = Field(default={})


def config_path(environ: Mapping[str, str]) -> Path:
    """Return where this user's config.toml is, or would be."""
    return Path(
        environ.get("XDG_CONFIG_HOME") or home(environ) / ".config", "ttbundle/config.toml"
    ).absolute()


def host_wheels(path: Path, wanted: set[str]) -> dict[str, str]:
    """Return the sources that the file gives for these packages, with their paths made absolute."""
    if not wanted or not os.path.isfile(path):  # noqa: PTH113 - Path raises in a home that we may not read
        return {}
    try:
        named = _Config.model_validate(read_toml(path, FORMAT)).wheels
    except ValidationError as error:
        problems = [replace(each, file=str(path)) for each in from_validation(error, _Config)]
        raise InvalidSpec(problems, "config.toml") from None
    sources = {name: absolute_source(text, path.parent) for name, text in named.items() if name in wanted}
    for name, source in sources.items():
        if not (is_remote(source) or os.path.exists(source)):  # noqa: PTH110
            raise InvalidSpec([Problem(("wheels", name), f"names {source}, which does not exist", str(path))])
    return sources
