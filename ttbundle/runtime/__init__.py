"""The code that is copied into every bundle. It imports nothing from the rest of ttbundle.

The modules beside this file are the entry points for run.sh, install.sh, vLLM's process and other programs.
It runs on Python 3.10+ with the standard library alone, except where a module says otherwise.
"""

from pathlib import Path

IMPORTED_FROM = Path(__file__).parent.stat().st_ino
"""This folder's inode at import time. A start compares it to detect that a rebuild replaced the folder."""
