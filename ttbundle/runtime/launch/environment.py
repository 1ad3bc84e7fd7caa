"""The server's environment, built from an allow-list, so that stray variables change nothing."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine import INDUCTOR_CACHE, TRITON_CACHE
from ttbundle.runtime.engine.command import default_variables
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.runtime.engine.owned import VARIABLES as ENGINE_VARIABLES
from ttbundle.runtime.targets import TARGETS
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.weights.folders import REVISION

_CACHES = {
    "HF_HOME": ".hf",
    "XDG_CACHE_HOME": ".cache",
    "TRITON_CACHE_DIR": TRITON_CACHE,
    "TORCHINDUCTOR_CACHE_DIR": INDUCTOR_CACHE,
}
_OVERRIDES = (*_CACHES, REVISION, "LD_PRELOAD")
_LOCALE = ("LANG", "LANGUAGE", "TZ")
_NOTABLE = (
    *("VLLM_", "HF_MODEL", "MODEL_WEIGHTS_DIR"),
    *(prefix for target in TARGETS.values() for prefix in target.notable_variables),
)
_QUIET = (KEY, "TT_MODEL_PRINT")
_STATE = "set TTBUNDLE_STATE_DIR in the caller's environment to move what serving writes"
_CALLER = "set it in the caller's environment"
_OWNED: Mapping[str, str] = {
    **dict.fromkeys(("HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"), _STATE),
    **dict.fromkeys(_CACHES, _CALLER),
    **dict.fromkeys(("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"), "log in on the host: a bundle contains no token"),
    "PATH": "add the program's package under packages.requirements",
    "PYTHONPATH": "set adapter.code, or add a wheel under packages.wheels",
    "PYTHONHOME": "set packages.python",
    "LD_PRELOAD": "set it in the caller's environment, and the launcher adds the target's libraries",
    "LD_LIBRARY_PATH": "ship the library in a wheel under packages.wheels",
    "MODEL_WEIGHTS_DIR": "set weights.repo or weights.path",
    REVISION: "set weights.revision",
    **ENGINE_VARIABLES,
}
"""The variables that the launcher owns, which a spec may not set. Each entry says what to do instead."""


def owned_variable(name: str, kind: str | None = None) -> str | None:
    """Return what to do instead, if the launcher owns this variable for target `kind` (default: for any)."""
    if name.startswith("TTBUNDLE_"):
        return _CALLER
    tables = [target.owned_variables for target in TARGETS.values() if kind in (None, target.kind)]
    return next((table[name] for table in (_OWNED, *tables) if name in table), None)


def home_of(bundle: Bundle) -> Path:
    """Return the server's home and working directory."""
    return bundle.state / ".cache/home"


def aliases(launch: Launch) -> dict[Path, Path]:
    """Return symlink -> folder for each folder with `:`, `;` or `$` in its path, which breaks PATH lists."""
    return {
        launch.private_dir / f"at-{digest_of(str(folder))[:12]}": folder
        for folder in (launch.bundle.root, launch.bundle.code, launch.bundle.venv)
        if set(str(folder)) & set(":;$")
    }


def base_env(launch: Launch, scratch: Path, library_path: Sequence[str]) -> dict[str, str]:
    """Return the variables that every target gets. A spec may change those that are not owned."""
    bundle, environ = launch.bundle, launch.environ
    listed = {folder: alias for alias, folder in aliases(launch).items()}
    root, code, venv = (listed.get(folder, folder) for folder in (bundle.root, bundle.code, bundle.venv))
    home = home_of(bundle)
    env: dict[str, object] = {
        **{name: value for name, value in environ.items() if name in _LOCALE or name.startswith("LC_")},
        "PATH": f"{venv}/bin:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": ":".join(dict.fromkeys([f"{code}/.ttbundle", str(code), str(root)])),
        # Never empty: cv2 appends a colon, and an empty entry means the current directory.
        "LD_LIBRARY_PATH": ":".join([f"{venv}/lib", *library_path]),
        "PYTHONSAFEPATH": 1,
        "PYTHONNOUSERSITE": 1,
        "PYTHONDONTWRITEBYTECODE": 1,
        "PYTHONUNBUFFERED": 1,
        "SSL_CERT_FILE": bundle.venv / "ssl/cacert.pem",
        "HOME": home,
        # torch asks for the user's name, and a container's user may have none.
        "USER": "ttbundle",
        "TMPDIR": scratch,
        "XDG_CONFIG_HOME": home / ".config",
        "XDG_DATA_HOME": home / ".local/share",
        "XDG_STATE_HOME": home / ".local/state",
        **{name: Path(environ.get(name) or bundle.state / path).absolute() for name, path in _CACHES.items()},
        "HF_MODEL": launch.weights.model_dir,
        "MODEL_WEIGHTS_DIR": launch.weights.model_dir,
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        **default_variables(home),
    }
    if launch.weights.revision:
        env[REVISION] = launch.weights.revision
    return {name: str(value) for name, value in env.items()}


def operator_preload(environ: Mapping[str, str]) -> list[str]:
    """Return the caller's LD_PRELOAD, with its relative paths made absolute."""
    entries = environ.get("LD_PRELOAD", "").replace(":", " ").split()
    return [str(Path(entry).absolute()) if "/" in entry and entry[0] != "$" else entry for entry in entries]


def notes_on(launch: Launch, env: Mapping[str, str], target_overrides: Collection[str]) -> list[str]:
    """Return notes on which of the caller's variables are used, and which look relevant but are ignored."""
    environ, honoured = launch.environ, (*_OVERRIDES, *target_overrides)
    switches = [name for profile in launch.bundle.plan.profiles.values() for name in profile.env]
    families = (*_NOTABLE, *(name.partition("_")[0] + "_" for name in switches))
    used = [f"{name}={environ[name]}" for name in honoured if environ.get(name)]
    ignored = sorted(
        name
        for name, value in environ.items()
        if (name.startswith(families) or name in switches)
        and name not in (*honoured, *_QUIET, *launch.extra_env)
        and env.get(name) != value
    )
    notes = [f"Using from your environment: {' '.join(used)}"] if used else []
    if ignored:
        notes.append(f"Ignoring from your environment: {', '.join(ignored)}. --env KEY=VALUE passes one in.")
    return notes


def private_dir(environ: Mapping[str, str]) -> Path:
    """Return the user's private directory.

    It is not under TMPDIR or XDG_RUNTIME_DIR: those change between logins, and the caches record this path.
    """
    return Path(environ.get("TTBUNDLE_RUNTIME_DIR") or "/tmp").absolute() / f"ttbundle-{os.getuid()}"
