"""Running ttbundle as a user does."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from ttbundle.runtime.bundle import STAMP, STAMP_FORMAT, open_bundle

REPO = Path(__file__).parents[2]
# What a test's processes need to find programs, the package store, and the network as this host reaches it.
_KEPT = (
    *("PATH", "HOME", "LANG", "XDG_CACHE_HOME", "TTBUNDLE_CACHE_DIR", "TTBUNDLE_RUNTIME_DIR"),
    *("HF_HUB_", "HF_HOME", "HF_ENDPOINT", "PIP_", "UV_", "CONDA_CHANNEL_ALIAS", "SSL_CERT_", "REQUESTS_CA_"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_env(**extra):
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(_KEPT)}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    env |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    env["TTBUNDLE_SFPI_SOURCE"] = f"http://127.0.0.1:{free_port()}"
    return env | {name: str(value) for name, value in extra.items()}


def offline_env(**extra):
    """Every source is behind a proxy that is not there."""
    proxy = f"http://127.0.0.1:{free_port()}"
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy)
    return clean_env(**proxies | {"no_proxy": "", "NO_PROXY": "", "UV_HTTP_RETRIES": "0"} | extra)


def run(*command, env=None, cwd=None, **options):
    words = list(map(str, command))
    return subprocess.run(
        words, env=env or clean_env(), cwd=cwd, capture_output=True, text=True, timeout=900, **options
    )


def ttbundle(*args, **options):
    return run(sys.executable, "-m", "ttbundle", *args, **options)


def succeeds(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def write_spec(folder, text, name="spec.toml"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def mark_installed(folder):
    """Give a bundle a stand-in environment around the tests' own interpreter, with no packages."""
    bundle = open_bundle(folder, {})
    for path in (bundle.python.parent, bundle.site_packages, (bundle.venv / STAMP).parent):
        path.mkdir(parents=True, exist_ok=True)
    if not bundle.python.exists():
        bundle.python.symlink_to(Path(sys.executable).resolve())
    (bundle.venv / STAMP).write_text(json.dumps({"format": STAMP_FORMAT, "lock": bundle.lock.digest}))
