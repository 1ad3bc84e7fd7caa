"""A launch plan as text, with its secrets left out."""

import json
from shlex import join, quote

from ttbundle.runtime.base.secrets import MASK
from ttbundle.runtime.engine.arguments import split_options
from ttbundle.runtime.launch.plan import LaunchPlan


def as_json(plan: LaunchPlan) -> str:
    """Return the plan as JSON, with a mask in place of each secret."""
    env = {name: MASK if name in plan.secrets else value for name, value in plan.env.items()}
    return json.dumps(
        {"env": env, "argv": plan.argv, "cwd": str(plan.cwd), "pending": plan.pending}, indent=2
    )


def as_shell(plan: LaunchPlan) -> str:
    """Return shell that repeats the launch, and reads each secret from its own environment.

    It is a subshell, so that pasting it into a terminal changes nothing there.
    """
    lines = [f"# Not known until ./install.sh has run: {', '.join(plan.pending)}"] if plan.pending else []
    private = quote(str(plan.private_dir))
    folders = dict.fromkeys([*plan.directories, *(path.parent for path in (*plan.links, *plan.files))])
    lines += [
        "(",
        "set -e",
        f"mkdir -p -m 700 {private}",
        f"test -O {private}",
        join(["mkdir", "-p", *map(str, folders)]),
        *(join(["ln", "-sfn", str(target), str(link)]) for link, target in plan.links.items()),
    ]
    for path, text in plan.files.items():
        lines.append(f"printf %s {quote(text)} > {quote(str(path))}")
        if text.startswith("#!"):
            lines.append(join(["chmod", "+x", str(path)]))
    variables = [
        f'{name}="${{{name}:?}}"' if name in plan.secrets else f"{name}={quote(value)}"
        for name, value in plan.env.items()
    ]
    command = [join(option.words) for option in split_options(plan.argv)]
    if "=" in plan.argv[0]:
        # env would read a program's path that contains "=" as one more variable.
        command.insert(0, """/bin/sh -c 'exec "$@"' sh""")
    return "\n".join(
        [*lines, f"cd {quote(str(plan.cwd))}", " \\\n  ".join(["exec env -i", *variables, *command]), ")"]
    )
