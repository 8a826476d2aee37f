#!/bin/sh
# install.sh install BUILD, or install.sh uninstall. The Makefile sets the folders.
set -eu
umask 022

program=$DESTDIR$BINDIR/dnnlua
library=$DESTDIR$LUADIR/dnnlua
core=$DESTDIR$CMODDIR/dnnlua
docs=$DESTDIR$DOCDIR
data=$DESTDIR$DATADIR

# Each line is what usage.lua writes, and where under DATADIR.
usage_files="man man/man1/dnnlua.1
bash bash-completion/completions/dnnlua
zsh zsh/site-functions/_dnnlua
fish fish/vendor_completions.d/dnnlua.fish"

# copy FOLDER PATH...: the copies get the same modes whatever the checkout's umask was.
copy() {
    folder=$1 && shift
    mkdir -p "$folder"
    cp -RL "$@" "$folder"
    chmod -R u=rwX,go=rX "$folder"
}

uninstall() {
    rm -rf "$program" "$library" "$core" "$docs/doc" "$docs/examples"
    rm -f "$docs/README.md" "$docs/LICENSE"
    rmdir "$docs" 2>/dev/null || :
    echo "$usage_files" | while read -r _ path; do rm -f "$data/$path"; done
}

install_usage() {
    echo "$usage_files" | while read -r kind path; do
        mkdir -p "$data/${path%/*}"
        "$1/bin/dnnlua" scripts/setup/usage.lua "$kind" >"$data/$path"
    done
}

case $1 in
uninstall) uninstall ;;
usage) install_usage "$2" ;;
install)
    uninstall # an older version's files must not linger
    install -D "$2/bin/dnnlua" "$program"
    copy "$core" "$2"/lib/*.so
    copy "$library" lua/dnnlua/*
    copy "$library/scripts" scripts/*.lua
    copy "$docs" README.md LICENSE doc examples
    install_usage "$2"
    echo "Installed $program."
    ;;
esac
