"""All that is copied into a bundle, and nothing else. It imports nothing above itself.

The modules beside this file are the ways in: run.sh, install.sh, vLLM's process and other programs.
It runs on Python 3.10+ with the standard library alone, except where a module says otherwise.
"""

from pathlib import Path

IMPORTED_FROM = Path(__file__).parent.stat().st_ino
"""A rebuild puts a new folder in the place of this one, which a start must notice."""
