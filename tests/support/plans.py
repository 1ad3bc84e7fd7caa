"""A launch and its plan, in this process."""

from ttbundle.runtime.launch import plan
from ttbundle.runtime.launch.options import parse_options


def prepare_launch(bundle, environ, argv=()):
    """What `./run.sh ARGV` would start."""
    return plan.prepare_launch(bundle, environ, parse_options(argv, environ))
