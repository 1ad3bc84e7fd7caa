#!/usr/bin/env bash
# Sets up ttbundle itself in .venv/ beside this script: ./install.sh [EXTRAS], such as "test" or "test,lint".
set -euo pipefail
here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
venv=$here/.venv
python=${PYTHON:-python3}

fail() {
    echo "error: $*" >&2
    exit 1
}

[[ $(uname -sm) == "Linux x86_64" ]] || fail "ttbundle runs on Linux x86_64 only, and this host is $(uname -sm)"
"$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    fail "ttbundle needs Python 3.10 or later as $python; name another with PYTHON=..."

# Without pip, since Debian and Ubuntu ship the part that adds it separately. uv is faster anyway.
"$venv/bin/python" -I -c '' 2>/dev/null || "$python" -I -m venv --clear --without-pip "$venv"
uv=$venv/bin/uv
if [[ ! -x $uv ]] && ! uv=$(type -P uv); then
    uv=$venv/bin/uv
    if "$python" -E -m pip --version >/dev/null 2>&1; then
        pip=("$python" -E -m pip install --ignore-installed --no-user --target "$venv/bootstrap" --upgrade)
        uv=$venv/bootstrap/bin/uv
    elif "$venv/bin/python" -I -m ensurepip >/dev/null 2>&1; then
        pip=("$venv/bin/python" -I -m pip install)
    else
        fail "$python has neither pip nor ensurepip; on Debian and Ubuntu: apt install python3-pip"
    fi
    echo "Fetching uv" >&2
    PIP_REQUIRE_VIRTUALENV=0 PIP_ROOT_USER_ACTION=ignore "${pip[@]}" --quiet --disable-pip-version-check uv
fi

# uv does not read pip's setting for a mirror.
[[ -z ${PIP_INDEX_URL:-} || -n ${UV_INDEX_URL:-} ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}
echo "Installing ttbundle into $venv" >&2
(cd -- "$here" && "$uv" pip install --quiet --compile-bytecode --python "$venv" --editable ".${1:+[$1]}")
rm -rf -- "$venv/bootstrap"
