"""The installer's own tools. A bundle has no ttbundle, so it fetches them, by the hashes in this folder."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.base.programs import run
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.base.tree import differing
from ttbundle.runtime.packages.store import Entry, Store

_MODULES = {"uv": ["uv"], "conda": ["rattler"], "pinning": ["huggingface_hub", "packaging", "tomli"]}
# Of uv's settings, only those that say where and how to connect: the others could change what is installed.
_UV_SETTINGS = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_HTTP_", "UV_CONCURRENT_"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_INSECURE_HOST", "UV_KEYRING_PROVIDER", "UV_OFFLINE"),
    *("UV_CONFIG_FILE", "UV_NO_CONFIG"),
)
_OUT_OF_REACH = ("Failed to fetch", "Request failed", "error sending request", "network was disabled")
_PIP_OUT_OF_REACH = ("NewConnectionError", "ProxyError", "ConnectTimeoutError", "NameResolutionError")


class ToolFailed(Failure):
    """uv or pip failed, and not because of the network or a full disk. The message is its error output."""


def require(store: Store, group: str) -> None:
    """Make a group of tools importable."""
    if all(find_spec(module) for module in _MODULES[group]):
        return
    pins = Path(__file__).with_name(f"{group}.txt")

    def install(scratch: Path, folder: Path) -> None:
        arguments = ["--target", str(folder), "--require-hashes", "--no-deps"]
        arguments += ["--only-binary", ":all:", "-r", str(pins)]
        # On a fresh host rattler and uv are wanted at once, and neither should wait for the other.
        if group == "uv" or not (find_spec("uv") or any(store.tools.glob("uv-*"))):
            say(f"Fetching {_MODULES[group][0]} for the installer")
            _run([*_first_installer(), *arguments], store, {})
        else:
            uv_pip(store, "install", *arguments, "--no-cache")

    sys.path.append(str(made_once(store, group, sha256_file(pins), install)))
    invalidate_caches()


def made_once(store: Store, kind: str, digest: str, fill: Callable[[Path, Path], None]) -> Path:
    """Return the store's folder for this kind and digest.

    If it is missing or damaged, `fill` is first called with a scratch folder and the folder to fill.
    """
    entry = Entry(store.tools / f"{kind}-{sys.implementation.cache_tag}-{digest[:20]}")
    with store.in_use() as scratch, locked(store.tools / f"{kind}.lock"):
        if (tree := entry.tree()) is None or differing(entry.files, tree.files):
            entry.discard(scratch)
            (scratch / "entry/files").mkdir(parents=True)
            fill(scratch, scratch / "entry/files")
            entry.commit(scratch / "entry")
    entry.mark_used()
    return entry.files


def _first_installer() -> list[str]:
    """Return the command that installs tools until we have uv: the host's uv, or else pip."""
    if host_uv := shutil.which("uv"):
        return [host_uv, "pip", "install", "--python", sys.executable, "--no-cache"]
    pip = ["-m", "pip"]
    if Path(sys.prefix, ".ttbundle").is_dir():  # A bundle's own Python has pip only as a wheel.
        pip = [str(next(Path(sys.prefix).glob("lib/python*/ensurepip/_bundled/pip-*.whl")) / "pip")]
    options = ["--no-user", "--no-compile", "--no-cache-dir", "--retries", "1", "--disable-pip-version-check"]
    return [sys.executable, "-E", "-B", *pip, "install", *options]


def uv(store: Store, *arguments: str, env: Mapping[str, str] | None = None) -> str:
    """Run uv, with the variables in `env` added, and return what it prints."""
    require(store, "uv")
    from uv import find_uv_bin

    return _run([find_uv_bin(), *arguments], store, env or {})


def uv_pip(store: Store, command: str, *arguments: str, env: Mapping[str, str] | None = None) -> str:
    """Run `uv pip COMMAND` for this interpreter."""
    return uv(store, "pip", command, "--python", sys.executable, *arguments, env=env)


def _run(command: Sequence[str], store: Store, extra: Mapping[str, str]) -> str:
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_UV_SETTINGS) or not name.startswith(("UV_", "PYTHON", "VIRTUAL_ENV"))
    }
    if "PIP_INDEX_URL" in env and not env.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        env["UV_DEFAULT_INDEX"] = env["PIP_INDEX_URL"]
    env |= {"UV_CACHE_DIR": str(store.downloads / "uv"), "NO_COLOR": "1", "PIP_REQUIRE_VIRTUALENV": "0"}
    # In the caller's directory, uv would read the settings of whatever project is there.
    result = run(command, env={**env, **extra}, cwd="/", check=False)
    if result.returncode:
        raise _failure(redact(result.stderr.strip()))
    return result.stdout


def _failure(output: str) -> Failure:
    """Tell the causes apart by what uv or pip said, since their exit codes do not."""
    if "No module named pip" in output:
        return Failure(
            f"{sys.executable} has no pip, and uv is not on PATH",
            "Install one of them; on Debian and Ubuntu: apt install python3-pip",
        )
    if "No space left on device" in output:
        return Failure(output, "The disk is full. Free some space, or move TTBUNDLE_CACHE_DIR, and retry.")
    if "hash mismatch" in output.lower() or "DO NOT MATCH THE HASHES" in output:
        return Failure(output, "The download is not the file that was pinned. Retry, and check your mirror.")
    if any(sign in output for sign in (*_OUT_OF_REACH, *_PIP_OUT_OF_REACH)):
        return NeedsNetwork(
            f"the Python package index is out of reach:\n{output}",
            "Check the network, or name a mirror in UV_DEFAULT_INDEX and PIP_INDEX_URL.",
        )
    return ToolFailed(output)
