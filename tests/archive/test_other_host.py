"""The real smollm2, as it arrives on a host that has nothing."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.bundles import run, succeeds, ttbundle

pytestmark = pytest.mark.stack

# glibc, and what Pillow takes only if it is there.
ALLOWED = re.compile(r"(ld-linux-x86-64|lib(c|dl|m|mvec|pthread|resolv|rt|util|nss_\w+|fribidi))\.so")
# Root's part: a network with only loopback. The rest is as the user "nobody".
ISOLATE = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up
os.setgroups([]); os.setgid(65534); os.setuid(65534)
os.execv(sys.argv[1], sys.argv[1:])
"""
SERVE = """
set -e
[[ -z $(type -P python3 python) ]]
"$1/run.sh" --detach >&2
trap '"$1/run.sh" --stop >&2' EXIT
"$1/venv/bin/python" -I -B -c '
import contextlib, json, pathlib, re, sys, urllib.request as u
messages = [{"role": "user", "content": "What is the capital of France?"}]
chat = json.dumps({"messages": messages, "max_tokens": 12, "temperature": 0}).encode()
request = u.Request("http://127.0.0.1:8000/v1/chat/completions", chat, {"content-type": "application/json"})
print(u.urlopen(request, timeout=600).read().decode())
for maps in pathlib.Path("/proc").glob("[0-9]*/maps"):
    with contextlib.suppress(OSError):
        if f"{sys.prefix}/lib/libtorch" in (text := maps.read_text()):
            print(*re.findall(r"/.*[.]so.*", text), sep="\\n")'
"""
COMPILED_AGAIN = """
import sys
from importlib.machinery import SourceFileLoader as Loader
original = Loader.source_to_code
Loader.source_to_code = lambda self, data, path: print(path) or original(self, data, path)
sys.path.insert(0, sys.argv[1])
import asyncio, fastapi, numpy, ttbundle.runtime.run
"""


@pytest.fixture
def host():
    if os.geteuid() or run("unshare", "-n", "true").returncode:
        pytest.skip("another user and an empty network take root")
    # Not under tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def test_after_plain_tar_it_answers_read_only_as_another_user_with_no_python_or_network(cpu_bundle, host):
    packed = json.loads(
        succeeds(ttbundle("pack", cpu_bundle, "--weights", "-o", host / "a.tar.zst", "--json")).stdout
    )
    succeeds(run("tar", "-xf", host / "a.tar.zst", "-C", host))
    bundle, state, programs = host / "smollm2", host / "state", host / "bin"
    succeeds(run("chmod", "-R", "a-w", bundle))
    for folder in (state, programs):
        folder.mkdir()
    os.chown(state, 65534, 65534)
    (programs / "bash").symlink_to(shutil.which("bash"))

    python = bundle / "venv/bin/python"
    env = {"PATH": str(programs), "TTBUNDLE_STATE_DIR": str(state), "TTBUNDLE_RUNTIME_DIR": str(state)}
    command = [
        shutil.which("unshare"),
        "-n",
        python,
        "-IB",
        "-c",
        ISOLATE,
        programs / "bash",
        "-c",
        SERVE,
        "-",
        bundle,
    ]
    served = succeeds(subprocess.run(command, env=env, cwd=host, capture_output=True, text=True, timeout=900))
    answer, *libraries = served.stdout.splitlines()
    assert "Paris" in json.loads(answer)["choices"][0]["message"]["content"]
    # This host has libraries that a minimal one lacks, so see that none of them was used.
    from_host = {Path(path).name for path in libraries if not path.startswith(str(host))}
    assert libraries and {name for name in from_host if not ALLOWED.match(name)} == set()
    assert not list(state.glob("model-dir*"))
    assert succeeds(run(python, "-IB", "-c", COMPILED_AGAIN, bundle / ".ttbundle")).stdout == ""
    assert json.loads(succeeds(ttbundle("verify", bundle, "--json")).stdout)["digest"] == packed["digest"]
