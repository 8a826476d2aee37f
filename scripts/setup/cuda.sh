#!/bin/bash
# Finds a CUDA Toolkit and cuDNN that the plug-in compiles with, and prints variables for make.
set -u
shopt -s nullglob

CC=${CC:-cc}
TARGET=$($CC -print-multiarch 2>/dev/null)

wheels() {
    python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null
}

# The roots of what the user has activated come before the machine's own.
usual_roots() {
    local environment nvcc
    for environment in "${VIRTUAL_ENV:-}" "${CONDA_PREFIX:-}"; do
        [ -z "$environment" ] ||
            printf '%s\n' "$environment" "$environment"/lib/python3*/site-packages/nvidia
    done
    if nvcc=$(command -v nvcc); then dirname "$(dirname "$(realpath "$nvcc")")"; fi
    printf '%s\n' /usr/local/cuda /opt/cuda /usr
    printf '%s\n' /usr/local/cuda-* | sort -rV
    wheels
}

# Sets `includes` and `libs` to a root's folders. conda keeps a part under targets/, and each
# wheel has a folder of its own.
open_root() {
    local part folder parts=("$1" "$1"/targets/*)
    [ "${1##*/}" != nvidia ] || parts=("$1"/*)
    for part in "${parts[@]}"; do
        for folder in "$part/include" "$part/include/$TARGET"; do
            [ ! -d "$folder" ] || includes+=("${folder%/}")
        done
        for folder in "$part/lib64" "$part/lib/$TARGET" "$part/lib"; do
            [ ! -d "$folder" ] || libs+=("${folder%/}")
        done
    done
}

# first NAME FOLDER...: prints the path of the first such file.
first() {
    local folder
    for folder in "${@:2}"; do
        if [ -e "$folder/$1" ]; then echo "$folder/$1" && return; fi
    done
    return 1
}

# macro NAME HEADER
macro() { awk -v name="$1" '$1 == "#define" && $2 == name { print $3; exit }' "$2"; }

# take PART NAME FOLDER...: adds a header's folder, or a library, to what the build will use.
take() {
    path=$(first "${@:2}") || { problem="$1 lacks $2" && return 1; }
    case $2 in
    *.h) headers+=("${path%/"$2"}") ;;
    *) libraries+=("$path") ;;
    esac
}

# Wheels have no links such as libnvrtc.so, so libraries go by their full names.
take_toolkit() {
    local includes=() libs=() name version
    headers=() libraries=()
    open_root "$1"
    version=$(macro CUDA_VERSION "$(first cuda.h "${includes[@]}" || echo /dev/null)")
    [ -n "$version" ] || return 1
    major=$((version / 1000))
    toolkit="CUDA $major.$((version % 1000 / 10)) in $1"
    [ "$major" -ge 12 ] || { problem="$toolkit is older than 12" && return 1; }
    for name in cuda.h cuda_runtime_api.h crt/host_defines.h nvrtc.h cublasLt.h; do
        take "$toolkit" "$name" "${includes[@]}" || return 1
    done
    for name in cublasLt nvrtc; do
        take "$toolkit" "lib$name.so.$major" "${libs[@]}" || return 1
    done
}

take_cudnn() {
    local includes=() libs=() header
    open_root "$1"
    header=$(first cudnn_version.h "${includes[@]}") || return 1
    cudnn="cuDNN $(macro CUDNN_MAJOR "$header").$(macro CUDNN_MINOR "$header") in $1"
    take "$cudnn" libcudnn.so.9 "${libs[@]}" && take "$cudnn" cudnn.h "${includes[@]}"
}

# NCCL is optional, and is loaded only when it is needed. So its folder is only remembered.
take_nccl() {
    local includes=() libs=() header library
    open_root "$1"
    header=$(first nccl.h "${includes[@]}") && library=$(first libnccl.so.2 "${libs[@]}") || return
    headers+=("${header%/*}") later=("$library")
}

# search TAKE CHOSEN [ROOT]: tries the root that the user chose, or else ROOT and the usual ones.
# Sets `root` to the one that will do, or `reason` to what the first near miss lacks.
search() {
    reason=""
    while IFS= read -r root; do
        problem=""
        if [ -d "$root" ] && "$1" "$root"; then return; fi
        reason=${reason:-$problem}
    done < <(if [ -n "$2" ]; then realpath -ms "$2"; else echo "${3:-}" && usual_roots; fi)
    return 1
}

give_up() {
    echo "CUDA_MISSING := ${reason:-found no $1}; $2 names another place (doc/install.md)"
    exit 0
}

# The compiler's own folders must keep their order, and the loader's need no RPATH.
print_flags() {
    local folder library
    for folder in "${headers[@]}"; do
        [[ $folder == /usr/include* ]] || echo "CUDA_INCLUDE += -isystem '$folder'"
    done
    for library in "${libraries[@]}"; do
        echo "CUDA_LINK += '$library'"
    done
    for library in "${libraries[@]}" "${later[@]}"; do
        [[ $library == /usr/lib* ]] || echo "CUDA_LINK += -Wl,-rpath,'${library%/*}'"
    done
}

search take_toolkit "${CUDA_HOME:-}" || give_up "CUDA Toolkit${CUDA_HOME:+ in $CUDA_HOME}" CUDA_HOME
home=$root later=()
search take_cudnn "${CUDNN_HOME:-}" "$home" ||
    give_up "cuDNN${CUDNN_HOME:+ in $CUDNN_HOME} to go with $toolkit" CUDNN_HOME
take_nccl "$home"
echo "CUDA_FOUND := $toolkit and $cudnn"
print_flags | awk '!seen[$0]++'
