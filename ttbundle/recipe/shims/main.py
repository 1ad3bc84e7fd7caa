"""The entry point through which this bundle's scripts run the launcher and the installer."""

import gc
import os
import sys

# ruff: noqa: PTH118, PTH120 - this block runs on the host's Python, which may be of any version
if sys.version_info < (3, 10):  # noqa: UP036
    bundle = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    for venv in (os.path.join(bundle, "venv"), os.environ.get("VENV", bundle)):
        python = os.path.join(venv, "bin/python")
        if os.access(os.path.join(venv, ".ttbundle"), os.F_OK) and os.access(python, os.X_OK):
            os.execv(python, [python, "-I", "-S", "-B"] + sys.argv)  # noqa: RUF005
    sys.exit("error: this bundle needs Python 3.10 or later to install, and " + sys.executable + " is older")
if sys.platform != "linux":
    sys.exit("error: a bundle runs on Linux x86_64 only, and this host is " + sys.platform)

from importlib import import_module
from pathlib import Path

COMMANDS = {
    "run": "ttbundle.runtime.run",
    "take-over": "ttbundle.runtime.supervise.start",
    "install": "ttbundle.runtime.install",
    "prepare": "ttbundle.runtime.weights.prepare",
}

if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports make no garbage, and collecting during them slows a start.
    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here))
    from ttbundle.runtime.base.errors import exit_code_of

    sys.exit(exit_code_of(lambda: import_module(COMMANDS[sys.argv[1]]).main(here.parent, sys.argv[2:])))
