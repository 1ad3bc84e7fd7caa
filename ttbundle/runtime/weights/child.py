"""Fetching in a child process, under the bundle's interpreter, which has huggingface_hub.

The parent writes one line of JSON to the child's standard input, and a failure comes back on its output.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure, NeedsNetwork, as_failure
from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.bundle.plan import Profile
from ttbundle.runtime.weights.assemble import assemble

_START = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import serve_parent; serve_parent()"
_HOST_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


def _environment(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str]:
    """The CA path built into the bundle's OpenSSL does not exist, so name one unless the user has."""
    env = dict(environ)
    if not env.get("SSL_CERT_FILE"):
        chosen = env.get("REQUESTS_CA_BUNDLE") or env.get("CURL_CA_BUNDLE")
        usual = (
            path for path in (*_HOST_CERTIFICATES, bundle.venv / "ssl/cacert.pem") if Path(path).exists()
        )
        if found := chosen or (None if env.get("SSL_CERT_DIR") else next(usual, None)):
            env["SSL_CERT_FILE"] = str(found)
    return env


def assemble_in_child(bundle: Bundle, profile: Profile, environ: Mapping[str, str]) -> None:
    with subprocess.Popen(
        [bundle.python, "-I", "-B", "-c", _START, Path(__file__).parents[3]],
        env=_environment(bundle, environ),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # Ctrl-C is the parent's to report. The child ends when its input closes.
    ) as child:
        assert child.stdin and child.stdout
        child.stdin.write(json.dumps([str(bundle.root), str(bundle.state), profile.name]).encode() + b"\n")
        answer = child.stdout.read()
        code = child.wait()
    if code and answer:
        kinds = {kind.exit_code: kind for kind in (BadUsage, NeedsNetwork)}
        raise kinds.get(code, Failure)(*json.loads(answer))
    if code:
        raise Failure(
            f"fetching the weights ended with status {code}",
            "Retry: it continues where it stopped. `ttbundle verify` checks the bundle's packages.",
        )


def serve_parent() -> None:
    root, state, profile = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        bundle = open_bundle(Path(root), {**os.environ, "TTBUNDLE_STATE_DIR": state})
        assemble(bundle, bundle.plan.profile(profile), os.environ, has_client=True)
    except (Failure, OSError) as error:
        failure = as_failure(error)
        print(json.dumps([failure.message, failure.hint]))
        sys.exit(failure.exit_code)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
