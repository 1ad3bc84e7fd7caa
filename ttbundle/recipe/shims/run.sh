#!/usr/bin/env bash
# Serves this bundle; try --help. Its settings are data, in .ttbundle/plan.json: rebuild to change them.
set -eu
self=${BASH_SOURCE[0]}
[[ ! -L $self ]] || self=$(readlink -f -- "$self")
[[ $self == /* ]] || self=$PWD/$self
here=${self%/*}
python=$here/venv/bin/python
[[ -x $python ]] || python=$(type -P python3) || python=${VENV:-$here/venv}/bin/python
[[ -x $python ]] || { echo "error: this bundle is not installed yet, and that needs python3 (3.10 or later)" >&2; exit 1; }
exec "$python" -I -S -B "$here/.ttbundle/main.py" run "$@"
