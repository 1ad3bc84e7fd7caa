"""The paths in a bundle's folder, and opening a bundle."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure, shell_code
from ttbundle.runtime.base.locks import is_in_use
from ttbundle.runtime.base.records import read_record
from ttbundle.runtime.bundle.lockfile import Lock, read_lock
from ttbundle.runtime.bundle.plan import Plan, read_plan
from ttbundle.runtime.bundle.recipe_files import finish_update

PROGRAMS = ("run.sh", "install.sh", "prepare_model_dir.py")
MAIN = ".ttbundle/main.py"
"""The launcher's entry point, which PROGRAMS run."""
LAUNCHER = ".ttbundle/ttbundle"
PLAN = ".ttbundle/plan.json"
SPEC = "bundle.toml"
CARD = "README.md"
ADAPTERS = "vllm_models"
METADATA = "vllm_metadata.json"
"""The file in each folder of ADAPTERS that tells the plugin the adapter's class."""
LOCK = "bundle.lock"
LOCAL_WEIGHTS = "weights"
LOCAL_LORA = "lora"
"""Part of the recipe: a folder for each LoRA adapter that is not on the Hub."""
WHEELS = "wheels"
SIDE_ENVIRONMENTS = tuple(f".venv.{number}" for number in range(1, 10))
STATE_DIR = "TTBUNDLE_STATE_DIR"
STAMP = ".ttbundle/installed.json"
"""Inside the environment: {"format": 1, "lock": the digest of the lock that it was installed from}."""
STAMP_FORMAT = 1
UNCOMPILED = ".ttbundle/uncompiled"
"""Inside the environment: an empty file that is there while some package has no bytecode."""
UNCHECKED = ".ttbundle/unchecked"
"""Inside the environment: an empty file that is there while the import check has yet to pass."""


@dataclass(frozen=True)
class Bundle:
    """An opened bundle: its folders, its plan and its lock."""

    root: Path
    state: Path
    """All that serving writes goes below this: the root, or TTBUNDLE_STATE_DIR."""
    venv: Path
    plan: Plan
    lock: Lock
    snapshot: Path | None = None
    """A server's own copy of the launcher and the adapter, which no rebuild touches."""
    generation: int = 0
    """How many versions the running server has started before this one."""

    @property
    def code(self) -> Path:
        """Return the folder whose `.ttbundle/` and `vllm_models/` run: a server's snapshot, or the root."""
        return self.snapshot or self.root

    @property
    def python(self) -> Path:
        """Return the environment's interpreter."""
        return self.venv / "bin/python"

    @property
    def site_packages(self) -> Path:
        """Return the environment's folder of packages."""
        return self.venv / self.lock.site_packages

    @property
    def installed(self) -> bool:
        """Tell whether the environment was installed from this lock."""
        return installed_from(self.venv, self.lock)


def is_bundle(folder: Path) -> bool:
    """Tell whether a folder is a bundle."""
    return (folder / PLAN).is_file()


def no_bundle(folder: Path) -> Failure:
    """Return the refusal of a folder that is not a bundle."""
    hint = "`ttbundle ps --all` lists your bundles, and `ttbundle build` makes one."
    return BadUsage(f"{folder} is not a bundle", hint)


def launched_from(command_line: Sequence[str]) -> str | None:
    """Return the bundle's folder, if this is the command line of a launcher."""
    return next((word.removesuffix(f"/{MAIN}") for word in command_line if word.endswith(f"/{MAIN}")), None)


def installed_from(venv: Path, lock: Lock) -> bool:
    """Tell whether an environment was installed from this lock."""
    with suppress(FileNotFoundError, NotADirectoryError, Failure):  # One of a newer format is replaced too.
        digest = read_record(venv / STAMP, STAMP_FORMAT, itemgetter("lock"))
        return digest == lock.digest and (venv / "bin/python").exists()
    return False


def side_environments(root: Path) -> list[Path]:
    """List the environments that were installed beside venv/ while a server was using venv/."""
    return [root / name for name in SIDE_ENVIRONMENTS if os.access(root / name / STAMP, os.F_OK)]


def venv_to_install(bundle: Bundle) -> Path:
    """Return where a bundle's packages are to go: venv/, unless a server uses other packages there."""
    usual, *others = (bundle.root / name for name in ("venv", *SIDE_ENVIRONMENTS))
    current = [venv for venv in (usual, *others) if installed_from(venv, bundle.lock)]
    if not is_in_use(usual):
        return usual
    return next(iter(current or [venv for venv in others if not is_in_use(venv)]), usual)


def state_of(folder: Path, environ: Mapping[str, str]) -> Path:
    """Return the folder for all that serving writes: the bundle's own, unless the caller names another."""
    return Path(environ.get(STATE_DIR) or folder).resolve()


def open_bundle(folder: Path, environ: Mapping[str, str]) -> Bundle:
    """Read a bundle's plan and lock, after finishing any update that was cut short."""
    if not is_bundle(folder):
        raise no_bundle(folder)
    root = folder.resolve()
    finish_update(root)
    lock = read_lock(root / LOCK)
    # Many shells export a VENV of their own, so it counts only if it came from this lock.
    named = [Path(environ["VENV"]).resolve()] if environ.get("VENV") else []
    venvs = (*named, root / "venv", *side_environments(root))
    return Bundle(
        root=root,
        state=state_of(root, environ),
        venv=next((venv for venv in venvs if installed_from(venv, lock)), root / "venv"),
        plan=read_plan(root / PLAN),
        lock=lock,
    )


def ensure_installed(bundle: Bundle, environ: Mapping[str, str], *options: str) -> Bundle:
    """Install the bundle if need be, and return it. It is read again, since an install may pin its lock."""
    if bundle.installed:
        return bundle
    from ttbundle.runtime.base.programs import run

    # install.sh prints only progress, so that goes to standard error. Standard output is for results.
    command = ["bash", str(bundle.root / "install.sh"), *options]
    if code := run(command, env=environ, stdout=2, stderr=None, check=False).returncode:
        raise Failure(f"{bundle.plan.name} could not be installed; the cause is above", "", shell_code(code))
    return open_bundle(bundle.root, environ)


def compiling_meanwhile(bundle: Bundle, environ: Mapping[str, str]) -> AbstractContextManager[object]:
    """While the block runs, compile on idle cores the bytecode that the install left for later."""
    if not (bundle.venv / UNCOMPILED).exists():
        return nullcontext()
    from subprocess import DEVNULL

    from ttbundle.runtime.base.programs import start

    command = ["bash", str(bundle.root / "install.sh"), "--bytecode=only", str(bundle.venv)]
    return start(command, env=environ, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


def leave_outdated_python(bundle: Bundle, environ: Mapping[str, str]) -> None:
    """If this runs on the bundle's own Python and the lock pins another, install that and start again."""
    running = ("python", sys.version.split()[0])
    pinned = any((each.name, each.version) == running for each in bundle.lock.packages)
    if not pinned and Path(sys.prefix).resolve() == bundle.venv and not bundle.installed:
        restart_if_python_was_replaced(ensure_installed(bundle, environ, "--bytecode=later"))


def restart_if_python_was_replaced(bundle: Bundle) -> None:
    """Re-exec this command if an install has replaced the Python that it is running on."""
    if Path(sys.prefix).resolve() == bundle.venv and not bundle.python.samefile("/proc/self/exe"):
        os.execv(bundle.python, [str(bundle.python), *sys.orig_argv[1:]])
