"""What install.sh does: install the packages, let the target add its own files, and check the imports."""

import argparse
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import (
    UNCHECKED,
    Bundle,
    open_bundle,
    restart_if_python_was_replaced,
    venv_to_install,
)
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
    parser.add_argument("--no-check", action="store_true", help="leave the import check to the first start")
    options = parser.parse_args(argv)
    if options.bytecode == "only":
        _yield_the_cores()
        finish_bytecode(_open(root, os.environ, options.venv), open_store(os.environ))
    else:
        install(
            root, os.environ, options.venv, compile_now=options.bytecode == "now", check=not options.no_check
        )
    return 0


def _yield_the_cores() -> None:
    """Drop this process to idle priority, so that it does not slow a server that is starting."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with suppress(OSError):
        if os.getsid(0) == os.getpid():  # Linux divides CPU time among sessions first, so nice ours too.
            Path("/proc/self/autogroup").write_text("19")


def _open(root: Path, environ: Mapping[str, str], venv: Path | None) -> Bundle:
    bundle = open_bundle(root, environ)
    return replace(bundle, venv=(venv or venv_to_install(bundle)).resolve())


def install(
    root: Path,
    environ: Mapping[str, str],
    venv: Path | None = None,
    *,
    compile_now: bool = True,
    check: bool = True,
) -> Bundle:
    """Bring a bundle's environment up to date, in `venv` or else in the bundle."""
    point_hints_at(bundle=root)
    store = open_store(environ)
    bundle = install_packages(partial(_open, root, environ, venv), store, borrow=not compile_now)
    restart_if_python_was_replaced(bundle)
    compile_launcher(bundle)
    if compile_now:
        finish_bytecode(bundle, store)
    target_for(bundle.plan.kind).after_install(bundle, environ)
    if check:
        check_imports(bundle, environ)
    else:
        (bundle.venv / UNCHECKED).touch()
    return bundle
