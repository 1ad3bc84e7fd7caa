"""What passes between `init` or `serve` and a target, when a spec is drafted from a model's name."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import BadUsage

UNSURE_CONTEXT = 2048
"""The context length to assume when a model's config.json gives none."""

Config = Mapping[str, Any]


class Model(NamedTuple):
    """A model on the Hub or in a folder. Fields that may need the network or a login are lazy callables."""

    name: str
    """Its Hub repo, or its folder's name."""
    config: Callable[[], Config]
    """Returns its config.json, or raises the Failure that a gated repo gives."""
    bases: Callable[[], Iterable[str]]
    """Yields the Hub repos that it is a fine-tune of, nearest first."""
    files: Mapping[str, int]
    """The size of each file."""
    resembles: Callable[[str], bool] = lambda repo: True
    """Tells whether it has the class and sizes of a Hub repo's model, as far as the configs can be read."""


class DraftOptions(NamedTuple):
    """What the user has asked of a draft."""

    environ: Mapping[str, str]
    keys: Mapping[str, Any] = {}
    """The [target] keys given on the command line, such as "mesh"."""
    named: bool = False
    """Whether the user chose this target. If so, `init` may draft on a host without the hardware."""
    to_serve: bool = False
    """Whether the draft is for `serve`, and so must work on this host. One for `init` may be unfinished."""


class Draft(NamedTuple):
    """What a target writes into a new spec."""

    tables: Mapping[str, Any]
    """The spec's tables, merged over a base that has the name, the weights and the target's kind."""
    about: str
    """Sentences that say what the model will run on. They are shown, and head the file."""
    comments: str = ""
    """What is left for the user to do, as comments at the file's end."""


class Unsuitable(BadUsage):
    """A target cannot serve this model on this host. The next target is tried, unless the user chose one."""


class SupportedModel(NamedTuple):
    """One line of `list --supported`."""

    mesh: str
    model: str
    status: str
    checked_on: str
    """The version of the model's code that its makers checked it on."""
    fits_host: bool
    note: str


def model_size(config: Config, *keys: str) -> int:
    """Return the first of these sizes that a config.json has, or 0. Values in `text_config` come first."""
    inner = config.get("text_config")
    sizes = {**config, **inner} if isinstance(inner, dict) else config
    return next((sizes[key] for key in keys if type(sizes.get(key)) is int and sizes[key] > 0), 0)


def context_of(config: Config) -> int:
    """Return the longest context that a model was trained for."""
    return model_size(config, "max_position_embeddings", "n_positions", "seq_length") or UNSURE_CONTEXT


def memory_of(model: Model) -> int:
    """Return how many bytes a model's weights take once they are loaded."""
    stored = sum(
        length for name, length in model.files.items() if re.fullmatch(r"model.*\.safetensors", name)
    )
    # vLLM loads 32-bit weights as 16-bit ones.
    return stored // (2 if "float32" in map(model.config().get, ("dtype", "torch_dtype")) else 1)
