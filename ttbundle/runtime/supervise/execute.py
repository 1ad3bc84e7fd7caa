"""`--exec`: run any command in a server's place, with its environment and its devices."""

import fcntl
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import make_private
from ttbundle.runtime.base.locks import keep_in_use
from ttbundle.runtime.base.processes import open_files
from ttbundle.runtime.bundle import ADAPTERS, Bundle, ensure_installed
from ttbundle.runtime.engine import GUARD
from ttbundle.runtime.engine.exposure import exposure_in
from ttbundle.runtime.launch.environment import aliases
from ttbundle.runtime.launch.host import lay_out, pin, require_host, take_priority
from ttbundle.runtime.launch.options import Options
from ttbundle.runtime.launch.plan import LaunchPlan, launch_of, plan_launch
from ttbundle.runtime.supervise.origin import refuse_edited_spec
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.weights.prepare import ensure

_SHELL = ("bash", "--norc")
"""The user's own start-up files would undo the environment."""
_FROM_THE_CALLER = (
    "TERM",
    "COLORTERM",
    "TERMINFO",
    "TERMINFO_DIRS",
    "NO_COLOR",
    "COLUMNS",
    "LINES",
    "TMPDIR",
)
_HOST_TERMINALS = "/etc/terminfo:/lib/terminfo:/usr/share/terminfo"
"""The host's terminfo folders, since the bundle's ncurses comes with none."""
_FIRST_LOCK = 100
"""The command inherits the locks at this descriptor and above, since shell scripts reuse the low ones."""
_NOT_FOUND, _NOT_RUNNABLE = 127, 126


def execute(bundle: Bundle, environ: Mapping[str, str], options: Options) -> NoReturn:
    """Install and fetch as a start would, lock the devices, and exec the command."""
    refuse_edited_spec(bundle.root)
    target = target_for(bundle.plan.kind)
    launch = launch_of(bundle, environ, options)
    require_host(launch)
    take_priority(options)
    if not bundle.installed:
        bundle = ensure_installed(bundle, environ)
        require_host(launch._replace(bundle=bundle))
    make_private(launch.private_dir)
    keep_in_use(bundle.venv)
    keep_in_use(launch.private_dir)
    launch = launch_of(bundle, environ, options, ensure(bundle, launch.profile, environ))._replace(
        serves=False
    )
    with target.claim(launch, say) as claim:
        plan = plan_launch(launch, options, exposure_in(launch.vllm_args), claim.plan)
        lay_out(
            plan._replace(directories=[each for each in plan.directories if str(each) != plan.env["TMPDIR"]])
        )
        for note in plan.notes:
            say(note)
        pin(options, claim)
        _become(options.command or _SHELL, _environment(launch, plan))


def _environment(launch: Launch, plan: LaunchPlan) -> dict[str, str]:
    root = launch.bundle.root
    root = next((alias for alias, folder in aliases(launch).items() if folder == root), root)
    # In a server, the plugin adds the adapters' folders to sys.path. Here PYTHONPATH has to.
    adapters = sorted(map(str, filter(Path.is_dir, root.glob(f"{ADAPTERS}/*"))))
    return {
        **{name: value for name, value in plan.env.items() if name not in ("TMPDIR", GUARD)},
        "PYTHONPATH": ":".join([plan.env["PYTHONPATH"], *adapters]),
        "TERMINFO_DIRS": _HOST_TERMINALS,
        "PS1": rf"({launch.bundle.plan.name}) \w\$ ",
        **{name: launch.environ[name] for name in _FROM_THE_CALLER if name in launch.environ},
        **launch.extra_env,
    }


def _become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Exec the command. It inherits this process's locks, so they are held for exactly as long as it runs."""
    for descriptor in open_files():
        if not os.get_inheritable(descriptor):
            fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_LOCK)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except (FileNotFoundError, ValueError):
        python = shlex.quote(f"{env['PATH'].partition(':')[0]}/python")
        raise Failure(
            f"{command[0]!r} is not in the bundle's environment, or among the system's programs",
            f"Give its path. To add a package for development: uv pip install --python {python} PACKAGE",
            _NOT_FOUND,
        ) from None
    except OSError as error:
        raise Failure(f"cannot run {command[0]}: {error.strerror}", "", _NOT_RUNNABLE) from None
