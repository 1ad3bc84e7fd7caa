"""run.sh's command line. Any option that run.sh does not know is passed to vLLM."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ttbundle.runtime.base.console import wrap
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.plan import DEFAULT_PROFILE, profile_in
from ttbundle.runtime.engine.arguments import Option, convert, split_options, within
from ttbundle.runtime.targets import TARGET_OPTIONS
from ttbundle.runtime.targets.devices import parse_cpu_list

_HELP_COLUMN = 23
_TARGET_HELP = "\n".join(
    f"  {f'{flag} FILE' if option.takes_file else flag:<21}{option.help}"
    for flag, option in TARGET_OPTIONS.items()
)
_HELP = f"""\
Usage: ./run.sh [OPTIONS] [vLLM arguments]

Serve this bundle with vLLM's OpenAI API, installing it first if need be.

Serving:
  --port N             the port (default: the spec's, else 8000; 0 takes a free one)
  --host ADDRESS       where to listen (default: 127.0.0.1). Beyond loopback, set VLLM_API_KEY
  --no-auth            serve anyone who can reach the port, with no key
  --profile NAME       one of the spec's profiles (or TTBUNDLE_PROFILE)
  --env KEY=VALUE      pass a variable to the server; may be repeated
  --force-greedy       with a drafter, serve sampling requests greedily instead of refusing them
  --plain              run stock `vllm serve`, with no start-up hook; the key and the guards stay on
{_TARGET_HELP}
  --wait SECONDS       queue this long for busy chips
  --cpus LIST          run on these cores, such as 0-7,16 (default: those next to the chips)
  --nice N             run at this niceness
  --detach             serve in the background, and return once ready
  --no-wait            with --detach: return at once
  --restart-on-failure restart an engine that crashes or hangs, on the same socket
  --hang-timeout SECONDS
                       end an engine that has work and has not moved for this long (default: 600; 0: never)
  --verbose            show each program that is run

Instead of serving:
  --print              print shell that repeats the launch (or TT_MODEL_PRINT=1)
  --print-json         print the launch as JSON
  --exec [-- COMMAND]  run a command, or a shell, with the server's environment and its locked devices
  --status             show this folder's servers; exit 0 only if ready
  --logs [-f]          show a server's log, and follow it
  --stop [--force]     stop a server gently, or at once
  --restart            switch a server to what this folder now has, and lose no request
  --rollback           have it go back to the version that it served before
  --json               with --detach, --status, --stop, --restart or --rollback: print JSON
  --help=all           list vLLM's arguments
"""

OPERATIONS = ("status", "logs", "stop", "restart", "rollback")
"""The actions on a server that is already there."""
_ACTIONS = [f"--{name}" for name in (*OPERATIONS, "print", "print-json", "detach", "exec", "help")]
_SHORT = {"-h": "--help", "-f": "--follow"}
_SWITCHES = {
    **dict.fromkeys(("--no-auth", "--force-greedy", "--plain", "--verbose", "--restart-on-failure"), ()),
    "--no-wait": ("detach",),
    "--follow": ("logs",),
    "--force": ("stop",),
    "--json": ("detach", "status", "stop", "restart", "rollback"),
}
"""Maps each switch to the actions that accept it. An empty tuple means all of them."""
_VALUES: Mapping[str, tuple[Callable[[str], Any], str]] = {
    "--profile": (str, "a name"),
    "--wait": (within(0, 10**9, float), "a number of seconds"),
    "--hang-timeout": (within(0, 10**9), "a whole number of seconds"),
    "--nice": (within(-20, 19), "a whole number from -20 to 19"),
    "--cpus": (parse_cpu_list, "a list of cores such as 0-7,16"),
}
"""Maps each flag to the function that parses its value, and to a description of valid values."""

_TARGET_FILES = [flag for flag, option in TARGET_OPTIONS.items() if option.takes_file]


class Options(NamedTuple):
    """What run.sh has been asked to do."""

    action: str = "serve"
    profile: str = DEFAULT_PROFILE
    env: Mapping[str, str] = {}
    vllm_args: Sequence[str] = ()
    target: Mapping[str, str] = {}
    """Those of TARGET_OPTIONS that were given, by flag."""
    words: Sequence[str] = ()
    """The whole command line with its paths made absolute, to repeat it from another directory."""
    command: Sequence[str] = ()
    """What `--exec` runs."""
    cpus: frozenset[int] = frozenset()
    nice: int | None = None
    wait: float = 0
    hang_timeout: int | None = None
    restart_on_failure: bool = False
    no_auth: bool = False
    force_greedy: bool = False
    plain: bool = False
    no_wait: bool = False
    follow: bool = False
    force: bool = False
    json: bool = False
    verbose: bool = False

    def hang_seconds(self, step_seconds: int = 60) -> int:
        """Return `--hang-timeout`, or by default ten times `step_seconds`. 0 means no timeout."""
        return 10 * step_seconds if self.hang_timeout is None else self.hang_timeout


def help_text() -> str:
    """Return the help of run.sh, which `ttbundle serve` shows too, fitted to 80 columns."""
    return "".join(
        f"{line[:_HELP_COLUMN]}{wrap(line[_HELP_COLUMN:], 79, _HELP_COLUMN)}\n" for line in _HELP.splitlines()
    )


def parse_options(argv: Sequence[str], environ: Mapping[str, str]) -> Options:
    """Read run.sh's command line, or refuse it."""
    argv, command = _split_command(list(argv))
    found: dict[str, Any] = {"profile": profile_in(environ), "command": tuple(command)}
    actions: set[str] = set()
    env: dict[str, str] = {}
    target: dict[str, str] = {}
    vllm_args: list[str] = []
    given = [_with_absolute_path(option) for option in split_options(word for word in argv if word != "--")]
    for option in given:
        flag = _SHORT.get(option.flag, option.flag)
        if flag == "--help" and option.values:
            actions.add("vllm-help")
            vllm_args.append(f"--help={option.value()}")
        elif flag in _TARGET_FILES:
            target[flag] = option.value()
        elif flag in (*_ACTIONS, *_SWITCHES, *TARGET_OPTIONS) and option.values:
            raise BadUsage(
                f"{option.flag} takes no value, and got {option.values[0]!r}", "See ./run.sh --help."
            )
        elif flag in _ACTIONS:
            actions.add(flag[2:])
        elif flag in _SWITCHES:
            found[_field(flag)] = True
        elif flag in TARGET_OPTIONS:
            target[flag] = ""
        elif flag == "--env":
            env.update([_variable(option.value())])
        elif flag == "--started-by":
            option.value()  # It is there only for `tt-model stop` to find in the command line.
        elif flag in _VALUES:
            found[_field(flag)] = convert(flag, option.value(), *_VALUES[flag])
        else:
            vllm_args += option.words
    action = _action(actions, environ)
    for flag, homes in _SWITCHES.items():
        if homes and _field(flag) in found and not actions.intersection(homes):
            raise BadUsage(f"{flag} goes with --{' or --'.join(homes)}", "See ./run.sh --help.")
    words = tuple(word for option in given for word in option.words)
    return Options(action=action, env=env, vllm_args=tuple(vllm_args), target=target, words=words, **found)


def _split_command(words: list[str]) -> tuple[list[str], list[str]]:
    """Return run.sh's own words, and the command of `--exec`, which follows it directly or after `--`."""
    if "--exec" not in words:
        return words, []
    end = words.index("--exec") + 1
    if words[end:] and not words[end].startswith("-"):
        return words[:end], words[end:]
    end = [*words, "--"].index("--", end)
    return words[:end], words[end + 1 :]


def _field(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _action(actions: set[str], environ: Mapping[str, str]) -> str:
    if "help" in actions:
        return "help"
    if environ.get("TT_MODEL_PRINT") == "1" and actions <= {"detach"}:
        return "print"
    if actions & {"print", "print-json"}:
        actions = actions - {"detach"}
    if len(actions) > 1:
        raise BadUsage(f"--{' and --'.join(sorted(actions))} do not go together", "Give one of them.")
    return next(iter(actions), "serve")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise BadUsage("--env takes KEY=VALUE", "For example: --env VLLM_LOGGING_LEVEL=DEBUG")
    return name, value


def _with_absolute_path(option: Option) -> Option:
    """Make an option's path absolute, as the server runs in another directory than the caller's."""
    if option.flag in _TARGET_FILES or option.names_a_file():
        return Option((option.flag, str(Path(option.value()).absolute())))
    return option
