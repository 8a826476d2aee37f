#!/bin/bash
# Installs a copy of the checkout in every way there is, deletes the copy, and then runs the main
# job with each installation.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
unset MAKEFLAGS MAKELEVEL BUILD LUA_PATH LUA_CPATH LUA_PATH_5_4 LUA_CPATH_5_4 SUDO_USER

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export DNNLUA_CACHE=$work/cache EXPECT_CUDA=no
prefix="$work/my prefix"
rockspec=dnnlua-scm-1.rockspec

fail() {
    echo "test-install: $*" >&2
    exit 1
}

# Shows a command's output only if it fails.
quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2 && fail "failed: $*"; }; }

# The system's packages stand in for the rock's dependencies, so no network is needed.
rocks() { quietly luarocks --lua-version 5.4 --tree "$work/$1" "${@:2}" --deps-mode none; }

# The core is compiled five times, so it is not optimised.
use_quick_compiler() {
    printf '#!/bin/sh\nexec %s "$@" -O0 -g0\n' "${CC:-cc}" >"$work/cc"
    chmod +x "$work/cc"
    export CC=$work/cc MAKEFLAGS=-j${JOBS:-$(nproc)}
}

copy_checkout() {
    mkdir "$work/copy"
    cp -R Makefile README.md LICENSE core lua scripts examples tests rocks doc "$work/copy"
    cd "$work/copy"
    git init -q . && git add .
    git -c user.name=test -c user.email=test@localhost commit -qm Copy
}

install_with_make() {
    quietly make install PREFIX="$prefix"
    if [ -e build/lib/libdnnlua_cuda.so ]; then EXPECT_CUDA=yes; fi
    quietly make install DESTDIR="$work/staged" PREFIX=/opt/dnnlua
    mv "$work/staged/opt/dnnlua" "$work/unstaged"
    quietly make install DESTDIR="$work/staged"
    echo mine >"$work/staged/usr/local/bin/other"
    quietly make uninstall DESTDIR="$work/staged"
    [ "$(find "$work/staged" ! -type d -o -name '*dnnlua*')" = "$work/staged/usr/local/bin/other" ] ||
        fail "make uninstall left or took too much"
}

install_with_luarocks() {
    rocks made make "rocks/$rockspec" CC="$CC"
    quietly make rock
    (cd build && rocks cloned build "$rockspec" CC="$CC")
    (cd build && rocks source-rock build dnnlua-scm-1.src.rock CC="$CC")
    (cd "$work" && quietly luarocks --lua-version 5.4 --tree "$work/made" pack dnnlua)
    rocks binary-rock install "$work"/dnnlua-scm-1.linux-*.rock
}

install_archive() {
    quietly make dist SETUP=no
    mkdir "$work/unpacked"
    tar -xzf build/dnnlua-*.tar.gz -C "$work/unpacked" --strip-components 1
}

run_job() { cd "$(mktemp -d -p "$work")" && quietly "$@" "$checkout/tests/install/job.lua"; }

# check_program PREFIX LIBRARY
check_program() {
    local script
    run_job "$1/bin/dnnlua"
    quietly "$1/bin/dnnlua" dataset create images lmdb
    quietly "$1/bin/dnnlua" --cpu predict --model run images/dark/1.jpg
    quietly "$1/bin/dnnlua" report run
    quietly diff -r --exclude scripts "$checkout/lua/dnnlua" "$1/$2/dnnlua"
    for script in "$checkout"/scripts/*.lua; do
        quietly "$1/bin/dnnlua" "$(basename "$script" .lua)" --help
    done
}

check_installed() {
    check_program "$1" share/lua/5.4
    LUA_PATH="$1/share/lua/5.4/?.lua;$1/share/lua/5.4/?/init.lua;;" \
        LUA_CPATH="$1/lib/lua/5.4/?.so;;" run_job lua5.4
    echo "ok: ${1##*/}"
}

# The archive must need nothing of the system's but glibc.
check_archive() {
    LUA_PATH=/nowhere/?.lua LUA_CPATH=/nowhere/?.so check_program "$1" lua
    ! ldd "$1/bin/dnnlua" "$1/lib/libdnnlua.so" | grep ' => ' | grep -Fv "$1" |
        grep -Ev 'lib(c|m|mvec|dl|pthread|rt|resolv|util)\.so' || fail "the archive lacks those"
    local name
    for name in liblua liblmdb libjpeg libpng libgomp lua-argparse lua-busted common/GPL; do
        compgen -G "$1/licences/$name*" >/dev/null || fail "the archive lacks the licence of $name"
    done
    echo "ok: the archive"
}

# offers SHELL LINE WORD
offers() {
    local words
    case $1 in
    fish) words=$(fish -c 'source $argv[1]; complete -C $argv[2]' \
        "$prefix/share/fish/vendor_completions.d/dnnlua.fish" "$2" | cut -f1) ;;
    bash) words=$(
        source "$prefix/share/bash-completion/completions/dnnlua"
        read -ra COMP_WORDS <<<"$2" && COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        set +eu && _dnnlua && printf '%s\n' "${COMPREPLY[@]}"
    ) ;;
    esac
    grep -qxe "$3" <<<"$words" || fail "$1 does not complete \"$2\" with $3"
}

check_usage() {
    local shell page=$prefix/share/man/man1/dnnlua.1
    quietly mandoc -Tlint -Werror "$page"
    [[ $(mandoc "$page" | sed 's/.\x08//g') == *"dnnlua dataset create"*--no-shuffle* ]] ||
        fail "the man page lacks a command's option"
    quietly zsh -n "$prefix/share/zsh/site-functions/_dnnlua"
    for shell in bash fish; do
        offers $shell "dnnlua devi" device_query
        offers $shell "dnnlua train --sol" --solver
        offers $shell "dnnlua dataset create --precision b" bf16
    done
    echo "ok: the man page and completion"
}

use_quick_compiler
copy_checkout
install_with_make
install_with_luarocks
install_archive
cd "$work" && rm -rf copy

check_installed "$prefix"
for tree in unstaged made cloned source-rock binary-rock; do check_installed "$work/$tree"; done
check_archive "$work/unpacked"
check_usage
