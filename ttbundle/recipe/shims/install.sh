#!/usr/bin/env bash
# Installs this bundle's packages from bundle.lock: ./install.sh [VENV]
set -eu
self=$(readlink -f -- "${BASH_SOURCE[0]}")
here=${self%/*}
python=$(type -P python3) || python=$here/venv/bin/python
[[ -x $python ]] || { echo "error: install.sh needs python3 (3.10 or later), with pip or uv" >&2; exit 1; }
exec "$python" -I -S -B "$here/.ttbundle/main.py" install "$@"
