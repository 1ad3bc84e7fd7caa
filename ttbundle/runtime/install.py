"""What install.sh does: install the packages, let the target add its own files, and check the imports."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import Bundle, open_bundle, restart_if_python_was_replaced, venv_to_install
from ttbundle.runtime.launch.import_check import check_imports
from ttbundle.runtime.packages.install import compile_launcher, finish_bytecode, install_packages
from ttbundle.runtime.packages.store import open_store
from ttbundle.runtime.targets import target_for


def main(root: Path, argv: Sequence[str]) -> int:
    """Carry out install.sh's command line."""
    parser = argparse.ArgumentParser(
        "install.sh", description="Install this bundle's packages from its lock."
    )
    parser.add_argument(
        "venv", nargs="?", type=Path, metavar="VENV", help="where; by default venv/ in the bundle"
    )
    parser.add_argument(
        "--bytecode",
        choices=("now", "later", "only"),
        default="now",
        help="`later` leaves compiling to the first start, and `only` does nothing but compile",
    )
    options = parser.parse_args(argv)
    if options.bytecode == "only":
        os.nice(19)  # A server may be starting.
        finish_bytecode(_open(root, os.environ, options.venv), open_store(os.environ))
    else:
        install(root, os.environ, options.venv, compile_now=options.bytecode == "now")
    return 0


def _open(root: Path, environ: Mapping[str, str], venv: Path | None) -> Bundle:
    bundle = open_bundle(root, environ)
    return replace(bundle, venv=(venv or venv_to_install(bundle)).resolve())


def install(
    root: Path, environ: Mapping[str, str], venv: Path | None = None, *, compile_now: bool = True
) -> Bundle:
    """Bring a bundle's environment up to date, in `venv` or else in the bundle."""
    point_hints_at(bundle=root)
    store = open_store(environ)
    bundle = install_packages(partial(_open, root, environ, venv), store)
    restart_if_python_was_replaced(bundle)
    compile_launcher(bundle)
    if compile_now:
        finish_bytecode(bundle, store)
    target_for(bundle.plan.kind).after_install(bundle, environ)
    check_imports(bundle, environ, store.import_checks)
    return bundle
