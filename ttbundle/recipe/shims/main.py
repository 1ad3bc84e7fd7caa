"""Where this bundle's scripts enter the launcher and the installer beside it."""

import gc
import sys

if sys.version_info < (3, 10):  # noqa: UP036 - this is the host's Python, which may be any
    sys.exit("error: this bundle needs Python 3.10 or later to install, and " + sys.executable + " is older")
if sys.platform != "linux":
    sys.exit("error: a bundle runs on Linux x86_64 only, and this host is " + sys.platform)

from importlib import import_module
from pathlib import Path

COMMANDS = {
    "run": "ttbundle.runtime.run",
    "install": "ttbundle.runtime.install",
    "prepare": "ttbundle.runtime.weights.prepare",
}

if __name__ == "__main__":
    gc.set_threshold(100000)  # Importing makes many objects and next to no garbage.
    here = Path(__file__).resolve().parent
    sys.path.insert(0, str(here))
    from ttbundle.runtime.base.errors import exit_code_of

    sys.exit(exit_code_of(lambda: import_module(COMMANDS[sys.argv[1]]).main(here.parent, sys.argv[2:])))
