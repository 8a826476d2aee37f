#!/bin/sh
# data.sh DNNLUA FOLDER [PART...]: the figures of "Data loading" in doc/performance.md.
# It needs a GPU, 5 GB in FOLDER, and Python with torchvision, psutil, scikit-learn and scikit-image.
set -eu

here=$(dirname "$(realpath "$0")")
dnnlua=$(realpath "$1")
mkdir -p "$2"
cd "$2"
shift 2

# create NAME SOURCE [OPTION...] makes an LMDB, unless it is there.
create() {
    name=$1 source=$2
    shift 2
    [ -d "$name" ] || "$dnnlua" dataset create "$source" "$name" "$@"
}

# A database that has each JPEG of a folder ten times.
create_tenfold() {
    for _ in $(seq 10); do ls "$1"/*/*.jpg; done | sed -E 's|.*/(..)/.*|& \1|' >"$1.txt"
    create "$1.lmdb" "$1.txt" --encode original
}

measure() { "$dnnlua" "$here/data.lua" "$@"; }

[ -d 500x375 ] || python3 "$here/data_images.py" . --count 2560
for part in ${*:-feeding loader pytorch finetuning memory}; do
    case $part in
    feeding)
        create_tenfold 256x256
        create_tenfold 500x375
        measure feeding 256x256.lmdb 500x375.lmdb
        ;;
    loader) measure loader 256x256 500x375 ;;
    pytorch) python3 "$here/data_loader.py" 256x256 500x375 ;;
    finetuning)
        create raw.lmdb 256x256
        measure finetuning raw.lmdb
        ;;
    memory)
        create once.lmdb 256x256 --encode original
        create_tenfold 256x256
        measure memory once.lmdb
        measure memory 256x256.lmdb
        ;;
    *) echo "data.sh: there is no part $part" >&2 && exit 2 ;;
    esac
done
