"""From run.sh's options and the caller's environment to a launch plan."""
