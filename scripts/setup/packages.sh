#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing: dnnlua's, or those of a named job.
set -eu

if [ "${1:-}" = lint ]; then
    required="clang-format clang-tidy libomp-dev lua5.4 lua-check python3-venv"
    optional=""
elif [ "${1:-}" = peers ]; then
    required="python3-venv"
    optional="chromium"
elif [ "${1:-}" = wheels ]; then
    required="python3-venv"
    optional=""
elif [ "${1:-}" = install ]; then
    required="git luarocks lua5.4 patchelf mandoc zsh fish"
    optional=""
elif [ "${1:-}" = fuzz ]; then
    required="clang"
    optional="libclang-rt-dev"
else
    required="gcc make libc6-dev pkg-config liblua5.4-dev libpng-dev libjpeg-dev zlib1g-dev \
libminizip-dev liblmdb-dev libedit-dev libutf8proc-dev libtiff-dev libwebp-dev libstb-dev \
libopenjp2-7-dev \
lua-argparse lua-dkjson lua-expat lua-yaml lua-filesystem lua-busted procps"
    optional="libdnnl-dev libopenmpi-dev openmpi-bin libhdf5-dev libleveldb-dev \
dataset-fashion-mnist patchelf curl ca-certificates"
fi

say() { echo "setup: $*" >&2; }

is_missing() { ! dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed; }
is_offered() { LC_ALL=C apt-cache policy "$1" 2>/dev/null | grep -q 'Candidate: [^(]'; }
has_package_lists() { apt-get indextargets 2>/dev/null | grep -q '^Identifier: Packages'; }

# Prints the packages of list $2 for which test $1 holds.
those() {
    for package in $2; do
        if "$1" "$package"; then printf ' %s' "$package"; fi
    done
}

apt_get() {
    if [ "$(id -u)" = 0 ]; then sudo=""; else sudo=sudo; fi
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

install_missing() {
    if [ "$(id -u)" != 0 ] && ! command -v sudo >/dev/null; then
        say "installing packages needs root or sudo"
        return 1
    fi
    apt_get update || say "could not refresh every package list; trying with what is there"
    offered=$(those is_offered "$optional")
    [ "$offered" = "$optional" ] || say "this release does not offer all of the optional$optional"
    [ -n "$required$offered" ] || return 0
    say "installing$required$offered"
    apt_get install $required $offered
}

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    say "this is not Debian or Ubuntu, so nothing is installed for you (SETUP=no hides this)."
    say "Install your system's versions of: $required${optional:+; and if you can, of: $optional}"
    exit 0
fi

required=$(those is_missing "$required")
optional=$(those is_missing "$optional")

# An optional package that this release lacks must not cost an update on every run.
if [ -z "$required" ] && [ -n "$optional" ] && has_package_lists; then
    optional=$(those is_offered "$optional")
fi
[ -n "$required$optional" ] || exit 0

say "missing:$required$optional (SETUP=no skips this step)"
if install_missing; then exit 0; fi
if [ -z "$required" ]; then
    say "going on without the optional$optional"
    exit 0
fi
say "failed; as root, run: apt-get update && apt-get install$required$optional"
exit 1
