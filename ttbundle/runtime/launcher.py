"""run.sh: plan a launch, then print it or carry it out. Each ending imports only what it needs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.bundle import Bundle, open_bundle
from ttbundle.runtime.errors import BadUsage
from ttbundle.runtime.exposure import port_in
from ttbundle.runtime.launch_plan import LaunchPlan, exposure_for, launch_of, plan_launch
from ttbundle.runtime.options import HELP, Options, parse_options
from ttbundle.runtime.report import say
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.base import Launch
from ttbundle.runtime.vllm_args import without


def prepare_launch(
    bundle: Bundle, environ: Mapping[str, str], argv: Sequence[str] = ()
) -> tuple[Launch, LaunchPlan]:
    """What `./run.sh ARGV` would start now. Writes nothing, and needs no card, weights or install."""
    options = parse_options(argv, environ)
    launch = launch_of(bundle, environ, options)
    exposure = exposure_for(launch, options)
    return launch, plan_launch(launch, options, exposure, target_for(bundle.plan.kind).plan(launch))


def main(root: Path, argv: Sequence[str]) -> int:
    environ = dict(os.environ)
    options = parse_options(argv, environ)
    if options.action == "help":
        print(HELP, end="")
        return 0
    bundle = open_bundle(root, environ)
    if options.action in ("serve", "detach"):
        from ttbundle.runtime.start import start

        return start(bundle, environ, options)
    if options.action in ("status", "logs", "stop"):
        return _operate(bundle, options)
    if options.action == "vllm-help":
        return _vllm_help(bundle, environ, argv)
    from ttbundle.runtime.printing import as_json, as_shell

    _, plan = prepare_launch(bundle, environ, argv)
    for note in plan.notes:
        say(note)
    print(as_json(plan) if options.action == "print-json" else as_shell(plan))
    return 0


def _operate(bundle: Bundle, options: Options) -> int:
    from ttbundle.runtime import commands

    if others := without(options.vllm_args, "--port"):
        raise BadUsage(f"--{options.action} does not take {others[0]}", "--port says which server you mean.")
    port = port_in(options.vllm_args)
    if options.action == "status":
        return commands.show_status(bundle, port, as_json=options.json)
    if options.action == "logs":
        return commands.show_log(bundle, port, follow=options.follow)
    return commands.stop_server(bundle, port, force=options.force, as_json=options.json)


def _vllm_help(bundle: Bundle, environ: Mapping[str, str], argv: Sequence[str]) -> int:
    import subprocess

    from ttbundle.runtime.files import remove_tree
    from ttbundle.runtime.layout import lay_out
    from ttbundle.runtime.server import PARSE_ONLY

    if not bundle.installed:
        raise BadUsage("vLLM is not installed yet, so it cannot list its arguments", "Run ./install.sh.")
    # No running server has port 0, so this TMPDIR is nobody's.
    _, plan = prepare_launch(bundle, environ, [*argv, "--port", "0"])
    lay_out(plan)
    try:
        return subprocess.call(plan.argv, env={**plan.env, PARSE_ONLY: "1"}, cwd=plan.cwd)
    finally:
        remove_tree(Path(plan.env["TMPDIR"]))
