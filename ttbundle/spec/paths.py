"""The local files that a spec names: those that a build copies, and those that a bundle cannot carry."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.base.secrets import is_secret_file
from ttbundle.runtime.base.tables import Key, Table, nested_items
from ttbundle.runtime.bundle.code import code_in
from ttbundle.runtime.engine.arguments import CHAT_TEMPLATE, ROUTE_FLAGS, Option, split_options
from ttbundle.runtime.launch.environment import owned_variable
from ttbundle.runtime.weights.lora import local_adapter_files
from ttbundle.spec.problems import Problem
from ttbundle.spec.values import is_lora_path, is_remote

# ruff: noqa: PTH110, PTH111, PTH112, PTH113 - Path raises for an unknown user and for a name that is too long

MAX_TEMPLATE = 100_000
"""A chat template is passed as one command-line argument, which Linux limits to 128 KiB."""
_RELATIVE = ("./", "../", "~/")
_LOST = "which a bundle cannot carry; ship it in a wheel or with the weights, or give it to run.sh"


def absolute_source(text: str, folder: Path) -> str:
    """Resolve a path that is written in a file in `folder`. A URL is returned unchanged."""
    return text if is_remote(text) else str(folder / os.path.expanduser(text))


def local_paths(data: Table, folder: Path) -> Iterator[tuple[Key, str]]:
    """Yield the key and value of each setting that names a local file or folder for the build to copy."""
    for key, text in list(nested_items(data)):
        if not (isinstance(text, str) and text):
            continue
        is_wheel = key[:-1] == ("packages", "wheels") and not is_remote(text)
        is_lora = key[:-1] == ("lora",) and (is_lora_path(text) or os.path.isdir(folder / text))
        if is_wheel or is_lora or key in (("weights", "path"), ("adapter", "code")):
            yield key, text


def path_problems(data: Table, reported: set[Key]) -> Iterator[Problem]:
    """Yield a problem for each local path that is missing or unusable, except for keys already `reported`."""
    for key, text in local_paths(data, Path("/")):
        if {key, key[:-1]} & reported:
            continue
        try:
            if key[0] == "lora":
                local_adapter_files(Path(text))
            elif key[0] == "packages" and not os.path.exists(text):
                yield Problem(key, f"names {text}, which does not exist")
            elif key[0] != "packages" and not os.path.isdir(text):
                yield Problem(key, f"names {text}, which is not a folder")
            elif key[0] == "adapter":
                require_shippable(code_in(Path(text)), text)
        except (Failure, OSError) as error:
            yield Problem.of(key, error)


def require_shippable(files: Mapping[str, Path], shown: str) -> None:
    """Refuse code that contains a secret."""
    if secrets := [name for name, path in files.items() if is_secret_file(path)]:
        raise BadUsage(
            f"{shown} contains what looks like a secret, and bundles get shared: {', '.join(secrets[:20])}",
            "Move it away, or start its name with a dot. If it is no secret, put it in a wheel of your own.",
        )


def inline_files(data: Table, folder_of: Callable[[Key], Path]) -> Iterator[Problem]:
    """Replace each chat template's path by its text. Yield a problem for other paths in args or env."""
    for key, value in list(nested_items(data)):
        place = key[2:] if key[:1] == ("profiles",) else key
        is_switch = place[:-1] == ("env",) and not owned_variable(str(key[-1]))
        if place == ("serve", "args") and isinstance(value, list):
            try:
                _inline_template(value, folder_of(key))
            except ValueError as error:
                yield Problem(key, str(error))
        elif is_switch and isinstance(value, str) and _is_authors(value, folder_of(key)):
            yield Problem(key, f"names {value}, {_LOST} with --env")


def _inline_template(args: list[object], folder: Path) -> None:
    # Edit `args` in place, so that items which are not strings remain for the schema to check.
    end, lost = 0, []
    for option in split_options(map(str, args)):
        end += len(option.words)
        if option.flag == CHAT_TEMPLATE and len(option.values) == 1:
            text = _template(option.values[0], folder)
            args[end - 1] = text if len(option.words) == 2 else f"{CHAT_TEMPLATE}={text}"
        else:
            lost += _paths_in(option, folder)
    if lost:
        raise ValueError(f"names {', '.join(lost)}, {_LOST}")


def _template(value: str, folder: Path) -> str:
    """Return a chat template's text. As in vLLM, a value with a brace or a newline is text, not a path."""
    if set(value) & set("{}\n"):
        return value
    path = folder / os.path.expanduser(value)
    if not os.path.isfile(path):
        raise ValueError(f"names the chat template {path}, which is not a file")
    if path.stat().st_size > MAX_TEMPLATE:
        raise ValueError(f"names {path}, which is over {MAX_TEMPLATE} bytes; put it with the weights")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"names {path}, which is not UTF-8 text; save it as UTF-8") from None
    if "{" not in text:
        raise ValueError(f"names {path}, which is not a Jinja template")
    # Prefix an empty Jinja comment, so that a leading "-" is not parsed as a flag.
    return f"{{##}}{text}" if text.startswith("-") else text


def _paths_in(option: Option, folder: Path) -> list[str]:
    if option.flag in ROUTE_FLAGS:
        return []
    values = (value.rpartition("=")[2] for value in option.values)  # --lora-modules name=path
    return [
        value
        for value in values
        if value.startswith(("/", *_RELATIVE)) or (set(value) & set("./") and os.path.exists(folder / value))
    ]


def _is_authors(value: str, folder: Path) -> bool:
    """Return whether a value is a relative path, or is under the author's home or the spec's folder."""
    roots = (os.path.expanduser("~").rstrip("/"), str(folder).rstrip("/"))
    return value.startswith(_RELATIVE) or any(root and f"{value}/".startswith(f"{root}/") for root in roots)
