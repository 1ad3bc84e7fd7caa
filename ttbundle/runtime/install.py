"""What install.sh does: install the packages, let the target add its own files, and check the imports."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.launch.import_check import prove
from ttbundle.runtime.packages.install import compile_launcher, install_packages
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.targets import target_for


def main(root: Path, argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "install.sh", description="Install this bundle's packages from its lock."
    )
    parser.add_argument(
        "venv", nargs="?", type=Path, metavar="VENV", help="where; by default venv/ in the bundle"
    )
    install(root, os.environ, parser.parse_args(argv).venv)
    return 0


def install(root: Path, environ: Mapping[str, str], venv: Path | None = None) -> Bundle:
    def reopen() -> Bundle:
        bundle = open_bundle(root, environ)
        return replace(bundle, venv=(venv or bundle.root / "venv").resolve())

    store = open_store(environ)
    bundle = install_packages(reopen, store)
    compile_launcher(bundle)
    target_for(bundle.plan.kind).after_install(bundle, environ)
    prove(bundle, environ, store.proofs)
    return bundle
