#!/bin/sh
# run.sh DNNLUA [CHECK.py...]: has other tools read what dnnlua writes. They live in the user's cache.
set -eu

here=$(dirname "$0")
tools=${XDG_CACHE_HOME:-$HOME/.cache}/dnnlua/peers
DNNLUA=$(realpath "$1")
export DNNLUA
shift

if ! cmp -s "$here/requirements.txt" "$tools/requirements.txt"; then
    echo "peers: installing $here/requirements.txt in $tools"
    python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check -r "$here/requirements.txt"
    cp "$here/requirements.txt" "$tools"
fi

[ $# -gt 0 ] || set -- "$here"/*.py
for check; do
    echo "peers: $check"
    "$tools/bin/python" -B "$check"
done
