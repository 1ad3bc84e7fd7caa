#!/usr/bin/env python3
"""Fetches this bundle's weights and lays out model-dir/. run.sh does the same when it has to."""

import os
import sys
from pathlib import Path

main = str(Path(__file__).resolve().with_name(".ttbundle") / "main.py")
os.execv(sys.executable, [sys.executable, "-I", "-S", "-B", main, "prepare", *sys.argv[1:]])
