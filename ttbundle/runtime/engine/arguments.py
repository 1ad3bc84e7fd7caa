"""vLLM's command line, read as its own parser would read it, without importing it.

That parser takes `--a_b` for `--a-b`, `--flag=value`, any unique abbreviation, and `--flag.key value`
for one key of a JSON flag. Of two uses of a flag, the later wins.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.tables import at, merged, nested_items
from ttbundle.runtime.bundle.plan import Profile

ADDITIONAL_CONFIG = "--additional-config"
_LONG_FORMS = {
    **dict.fromkeys(("-as", "-asc"), "--api-server-count"),
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-dpm": "--data-parallel-multi-port-external-lb",
}
"""Short flags that the launcher reads or refuses. The server checks again, with vLLM's own parser."""
CHAT_TEMPLATE = "--chat-template"
ROUTE_FLAGS = ("--root-path", "--disable-access-log-for-endpoints")
"""Flags whose values look like file paths, but are URL routes."""
_PATH_FLAGS = (
    CHAT_TEMPLATE,
    "--allowed-local-media-path",
    "--generation-config",
    "--log-config-file",
    "--reasoning-parser-plugin",
    "--ssl-ca-certs",
    "--ssl-certfile",
    "--ssl-keyfile",
    "--tokenizer",
    "--tool-parser-plugin",
)
_KEYWORDS = ("auto", "vllm")


class Option(NamedTuple):
    """One flag of a command line, with its values."""

    words: tuple[str, ...]
    """As typed: a flag and its values. Words before the first flag make an option with no flag."""

    @property
    def _name(self) -> str:
        return self.words[0].partition("=")[0] if _is_flag(self.words[0]) else ""

    @property
    def flag(self) -> str:
        """The flag in its usual spelling, without its keys or value."""
        flag = self._name.partition(".")[0].replace("_", "-")
        return _LONG_FORMS.get(flag, flag)

    @property
    def keys(self) -> list[str]:
        """The path into a JSON flag, as in `--flag.outer.inner`."""
        return self._name.split(".")[1:]

    @property
    def values(self) -> tuple[str, ...]:
        """The values, whether they came after an equals sign or as words."""
        if not self._name:
            return self.words
        _, equals, value = self.words[0].partition("=")
        return (value, *self.words[1:]) if equals else self.words[1:]

    def means(self, flag: str) -> bool:
        """Return whether this is `flag` or its abbreviation. Any prefix counts, even another real flag."""
        return len(self.flag) > len("--") and flag.startswith(self.flag)

    def value(self) -> str:
        """Return the only value, and refuse more or fewer."""
        if len(self.values) != 1:
            raise BadUsage(f"{self.flag} takes one value, and got {len(self.values)}", "See ./run.sh --help.")
        return self.values[0]

    def names_a_file(self) -> bool:
        """Return whether vLLM would open the value as a file or folder that is there."""
        may_be_path = self.flag in _PATH_FLAGS and not self.keys and self.value() not in _KEYWORDS
        return may_be_path and os.path.lexists(self.value())


def _is_flag(word: str) -> bool:
    return word.startswith("--") or (word.startswith("-") and word[1:2].isalpha() and " " not in word)


def split_options(args: Iterable[str]) -> list[Option]:
    """Group a command line's words by flag."""
    groups: list[list[str]] = []
    for word in args:
        if _is_flag(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return [Option(tuple(group)) for group in groups]


def last_value(args: Iterable[str], flag: str) -> str | None:
    """Return the value that vLLM would take for a one-value flag, such as "--max-num-seqs"."""
    found = [option for option in split_options(args) if option.means(flag)]
    return found[-1].value() if found else None


def without_flags(args: Iterable[str], *flags: str) -> list[str]:
    """Return `args` with every use of `flags` left out."""
    kept = (option for option in split_options(args) if not any(map(option.means, flags)))
    return [word for option in kept for word in option.words]


def profile_args(profile: Profile) -> list[str]:
    """Return a profile's `[serve]` as vLLM arguments."""
    args = []
    for key, value in profile.serve.items():
        name = key.replace("_", "-")
        if key == "tool_call_parser":
            args.append("--enable-auto-tool-choice")
        if isinstance(value, bool):
            args.append(f"--{name}" if value else f"--no-{name}")
        else:
            args += [f"--{name}", str(value)]
    return [*args, *profile.args]


def additional_config(args: Iterable[str]) -> dict[str, Any]:
    """Return the whole of --additional-config."""
    return merged_json(args, ADDITIONAL_CONFIG)


def merged_json(args: Iterable[str], flag: str) -> dict[str, Any]:
    """Return every use of a JSON flag, merged key by key. vLLM itself would keep only the last."""
    config: dict[str, Any] = {}
    for option in split_options(args):
        if option.means(flag):
            given = _as_object(flag, option.keys, option.value())
            _require_tables_kept(flag, config, given)
            config = merged(config, given)
    return config


def _as_object(flag: str, keys: Sequence[str], text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    if keys and keys[-1].endswith("+"):
        keys, value = [*keys[:-1], keys[-1][:-1]], text.split(",")
    for key in reversed(keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise BadUsage(
            f"{flag} must be a JSON object, not {text!r}",
            f"""For example: {flag} '{{"name": "value"}}'""",
        )
    return value


def _require_tables_kept(flag: str, config: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for key, value in nested_items(given):
        if key and isinstance(at(config, key), dict) and not isinstance(value, dict):
            raise BadUsage(
                f"{flag} would replace all the settings under {key[-1]!r} with {value!r}",
                "Give an object with just the keys to change.",
            )


def convert(flag: str, text: str, reader: Callable[[str], Any], wanted: str) -> Any:
    """Read a flag's value with `reader`, or refuse it, saying what is `wanted`."""
    try:
        return reader(text)
    except ValueError:
        raise BadUsage(f"{flag} takes {wanted}, not {text!r}", "See ./run.sh --help.") from None


def within(low: int, high: int, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """Return a reader for `convert` that takes a number from `low` to `high`."""

    def read(text: str) -> Any:
        if not low <= (number := kind(text)) <= high:
            raise ValueError(text)
        return number

    return read
