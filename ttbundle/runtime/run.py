"""run.sh: plan a launch, then print it or carry it out. Each action imports only what it needs."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ttbundle.runtime.base.console import VERBOSE, say
from ttbundle.runtime.base.errors import BadUsage, Failure, as_failure
from ttbundle.runtime.base.hints import point_hints_at
from ttbundle.runtime.bundle import Bundle, leave_outdated_python, open_bundle
from ttbundle.runtime.engine.arguments import without_flags
from ttbundle.runtime.engine.exposure import port_in
from ttbundle.runtime.launch.options import OPERATIONS, Options, help_text, parse_options
from ttbundle.runtime.launch.plan import prepare_launch


def main(root: Path, argv: Sequence[str]) -> int:
    """Do what run.sh's arguments ask of the bundle at `root`, and return the exit code."""
    point_hints_at(bundle=root)
    try:
        return _run(root, argv)
    except (Failure, OSError) as error:
        if {"--detach", "--json"} <= set(argv):
            failure = as_failure(error)
            print(json.dumps({"error": failure.message, "hint": failure.hint}, indent=2))
        raise


def _run(root: Path, argv: Sequence[str]) -> int:
    options = parse_options(argv, os.environ)
    if options.verbose:
        os.environ[VERBOSE] = "1"
    environ = dict(os.environ)
    if options.action == "help":
        print(help_text(), end="")
        return 0
    bundle = open_bundle(root, environ)
    if options.action in ("serve", "detach"):
        from ttbundle.runtime.supervise.start import start

        leave_outdated_python(bundle, environ)
        return start(bundle, environ, options)
    if options.action == "exec":
        from ttbundle.runtime.supervise.execute import execute

        leave_outdated_python(bundle, environ)
        execute(bundle, environ, options)
    if options.action in OPERATIONS:
        return _operate(bundle, options)
    if options.action == "vllm-help":
        return _vllm_help(bundle, environ, options)
    from ttbundle.runtime.launch.printing import as_json, as_shell

    _, plan = prepare_launch(bundle, environ, options)
    for note in plan.notes:
        say(note)
    print(as_json(plan) if options.action == "print-json" else as_shell(plan))
    return 0


def _operate(bundle: Bundle, options: Options) -> int:
    from ttbundle.runtime.supervise import display

    if others := without_flags(options.vllm_args, "--port"):
        raise BadUsage(f"--{options.action} does not take {others[0]}", "--port says which server you mean.")
    port = port_in(options.vllm_args)
    if options.action == "status":
        return display.show_status(bundle, port, as_json=options.json)
    if options.action == "logs":
        return display.show_log(bundle, port, follow=options.follow)
    if options.action != "stop":
        return display.restart_server(bundle, port, back=options.action == "rollback", as_json=options.json)
    return display.stop_server(bundle, port, force=options.force, as_json=options.json)


def _vllm_help(bundle: Bundle, environ: Mapping[str, str], options: Options) -> int:
    from ttbundle.runtime.base.files import remove_tree
    from ttbundle.runtime.base.programs import run
    from ttbundle.runtime.engine import PLAIN
    from ttbundle.runtime.launch.host import lay_out

    if not bundle.installed:
        raise BadUsage("vLLM is not installed yet, so it cannot list its arguments", "Run ./install.sh.")
    # TMPDIR is named after the port. No running server has port 0, so this one is safe to delete afterwards.
    _, plan = prepare_launch(bundle, environ, options._replace(vllm_args=(*options.vllm_args, "--port", "0")))
    lay_out(plan)
    try:
        return run(
            plan.argv, env={**plan.env, PLAIN: "1"}, cwd=plan.cwd, stdout=None, stderr=None, check=False
        ).returncode
    finally:
        remove_tree(Path(plan.env["TMPDIR"]))
