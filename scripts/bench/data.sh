#!/bin/sh
# data.sh DNNLUA FOLDER [PART...]: the figures of "Data loading" in doc/performance.md.
# It needs a GPU, 5 GB in FOLDER, and Python with torchvision, psutil, scikit-learn and scikit-image.
set -eu

here=$(dirname "$(realpath "$0")")
dnnlua=$(realpath "$1")
mkdir -p "$2"
cd "$2"
shift 2

make_sets() {
    python3 "$here/data_images.py" . --count 2560
    for size in 256x256 500x375; do
        for _ in 1 2 3 4 5 6 7 8 9 10; do ls "$size"/*/*.jpg; done | sed -E 's|.*/(..)/.*|& \1|' >"$size.txt"
        "$dnnlua" dataset create "$size.txt" "$size.lmdb" --encode original
    done
    "$dnnlua" dataset create 256x256 tenth.lmdb --encode original
    "$dnnlua" dataset create 256x256 raw.lmdb
}

measure() { "$dnnlua" "$here/data.lua" "$@"; }

[ -d raw.lmdb ] || make_sets
for part in ${*:-feeding loader pytorch finetuning memory}; do
    case $part in
    feeding) measure feeding 256x256.lmdb 500x375.lmdb ;;
    loader) measure loader 256x256 500x375 ;;
    pytorch) python3 "$here/data_loader.py" 256x256 500x375 ;;
    finetuning) measure finetuning raw.lmdb ;;
    memory) measure memory tenth.lmdb && measure memory 256x256.lmdb ;;
    *) echo "data.sh: there is no part $part" >&2 && exit 2 ;;
    esac
done
