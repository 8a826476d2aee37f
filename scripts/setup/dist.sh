#!/bin/sh
# dist.sh BUILD DIST: makes DIST a folder that runs anywhere, given glibc and NVIDIA's libraries,
# and packs it in an archive beside it.
set -eu

build=$1
dist=$2

# The kept libraries, then busted and what it requires.
modules="argparse dkjson lfs lxp lyaml yaml busted cliargs luassert mediator pl say system term"

fail() {
    echo "dist: $*" >&2
    exit 1
}

copy_project() {
    mkdir -p "$dist/lib/lua"
    for path in "$build/bin" "$build/lib" lua scripts examples tests doc README.md LICENSE; do
        if [ -e "$path" ]; then cp -RL "$path" "$dist"; fi
    done
    cp scripts/setup/dist.mk "$dist/Makefile"
    DESTDIR="" BINDIR="" LUADIR="" CMODDIR="" DOCDIR="" DATADIR="$dist/share" \
        scripts/setup/install.sh usage "$build"
}

# What is bundled keeps its licence: the notice of its package, and the common texts that this names.
copy_licence() {
    real=$(realpath "$1")
    package=$(dpkg-query -S "$real" "${real#/usr}" 2>/dev/null | sed -n '1s/[:,].*//p')
    notice=/usr/share/doc/$package/copyright
    if [ ! -f "$notice" ]; then
        echo "dist: no licence was found for $1; add it to $dist/licences before you pass that on" >&2
        return
    fi
    mkdir -p "$dist/licences/common"
    cp -L "$notice" "$dist/licences/$package.txt"
    grep -o '/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$notice" | while read -r text; do
        if [ -f "$text" ]; then cp -L "$text" "$dist/licences/common"; fi
    done
}

# A module is any of NAME.lua, NAME.so and a folder NAME, wherever Lua looks for them.
copy_module() {
    found=""
    for folder in $module_folders; do
        for path in "$folder/$1.lua" "$folder/$1.so" "$folder/$1"; do
            [ -e "$path" ] || continue
            cp -RLn "$path" "$dist/lib/lua"
            copy_licence "$(find -L "$path" -type f | head -n 1)"
            found=yes
        done
    done
    [ -n "$found" ] || fail "the Lua module $1 is missing; run \`make setup\`"
}

binaries() { find "$dist/bin" "$dist/lib" -type f \( -name dnnlua -o -name '*.so*' \); }

# glibc's parts and MPI must be the server's own, and all that the CUDA plug-in adds is NVIDIA's.
copy_shared_libraries() {
    binaries | grep -Ev 'libdnnlua_(cuda|mpi)' | xargs -d '\n' ldd | awk '$2 == "=>" { print $1, $3 }' |
        sort -u |
        while read -r name path; do
            case ${name%%.so*} in
            libdnnlua | libc | libm | libmvec | libdl | libpthread | librt | libresolv | libutil) ;;
            *)
                cp -L "$path" "$dist/lib/$name"
                copy_licence "$path"
                ;;
            esac
        done
}

relocate() {
    strip --strip-unneeded "$1"
    lib=\$ORIGIN/$(realpath --relative-to "$(dirname "$1")" "$dist/lib")
    case $1 in
    *libdnnlua_cuda.so) patchelf --force-rpath --set-rpath "$lib:/usr/local/cuda/lib64" "$1" ;;
    *) patchelf --set-rpath "$lib" "$1" ;;
    esac
}

command -v patchelf >/dev/null || fail "patchelf is missing; run \`make setup\`"
module_folders=$("$build/bin/dnnlua" -e '
    for folder in (package.path .. ";" .. package.cpath .. ";"):gmatch "([^;]*)/%?[^;]*;" do
      if folder:sub(1, 1) == "/" then print(folder) end
    end')

rm -rf "$dist"
copy_project
for module in $modules; do copy_module "$module"; done
copy_shared_libraries
binaries | while read -r binary; do relocate "$binary"; done

name=$("$dist/bin/dnnlua" --version | tr ' ' -)-linux-$(uname -m)
archive=$(dirname "$dist")/$name.tar.gz
tar -czf "$archive" -C "$dist" --owner 0 --group 0 --transform "s|^\.|$name|S" .
echo "$dist is ready, and packed as $archive: $(du -h "$archive" | cut -f1)."
