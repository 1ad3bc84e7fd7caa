"""Rewrites the commands in messages so that they work from the user's working directory.

Write a message as if from inside a bundle: `./run.sh`, `./install.sh`, or `ttbundle COMMAND BUNDLE` or SPEC.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from shlex import quote

_SCRIPT = r"(?<![^\s`(])\./((?:run|install)\.sh)\b"
_PLACEHOLDER = r"\b(ttbundle [a-z]+ )(BUNDLE|SPEC)\b"
_USES_STATE = r"(?<![^\s`(])(?=\./run\.sh\b(?! --help)|ttbundle (?!build)[a-z]+ BUNDLE\b)"
_STATE_DIR = "TTBUNDLE_STATE_DIR"
_typed: dict[str, str] = {}
"""What the user would type for BUNDLE and for SPEC. A process works on one of each."""


def typed_path(path: Path) -> str:
    """Spell a path for a command line: from ./ if it is below the working directory, or else in full."""
    with suppress(ValueError, OSError):  # The working directory may have been deleted.
        below = Path(os.path.abspath(path)).relative_to(Path.cwd())  # noqa: PTH100 - links keep their names
        return f"./{below}" if below.name else "."
    return str(path)


def point_hints_at(*, bundle: Path | None = None, spec: str | None = None) -> None:
    """Name the bundle or the spec that this process works on. Do it before changing directory."""
    if bundle:
        _typed["BUNDLE"] = typed_path(bundle)
    if spec:
        _typed["SPEC"] = spec


def with_real_commands(text: str) -> str:
    """Return a message in which the commands name this process's bundle and spec."""

    def argument(placeholder: str) -> str:
        # `build` takes a bundle's folder as its spec.
        return quote(_typed.get(placeholder) or _typed.get("BUNDLE") or placeholder)

    def script(name: str) -> str:
        if "BUNDLE" in _typed:
            return quote(f"{_typed['BUNDLE']}/{name}")
        if "SPEC" in _typed:
            return "ttbundle serve SPEC" if name == "run.sh" else "ttbundle build SPEC --install"
        return f"./{name}"

    # A bundle found by name may use a state folder that is not set in the user's shell, so commands name it.
    if "BUNDLE" in _typed and (state := os.environ.get(_STATE_DIR)):
        text = re.sub(_USES_STATE, lambda _: f"{_STATE_DIR}={quote(state)} ", text)
    text = re.sub(_SCRIPT, lambda found: script(found[1]), text)
    return re.sub(_PLACEHOLDER, lambda found: found[1] + argument(found[2]), text)
