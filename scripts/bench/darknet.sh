#!/bin/sh
# darknet.sh DNNLUA BCCD_TAR [OPTIONS]: trains yolov3-tiny on BCCD twice, first with an empty cache
# of kernels, and prints mAP, speed and nvidia-smi's peak. Then the memory at 608x608.
set -eu

dnnlua=$(realpath "$1")
archive=$(realpath "$2")
shift 2
bench=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
tar xf "$archive"
export DNNLUA_CACHE="$work/cache"
data=bccd/bccd.data
cfg=bccd/yolov3-tiny-bccd.cfg

# Runs a command with its output in the file "log", and sets `peak` and `seconds`.
watch() {
    nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader,nounits --loop-ms=100 >memory &
    watcher=$!
    start=$(date +%s.%N)
    status=0
    "$@" >log || status=$?
    seconds=$(awk "BEGIN { print $(date +%s.%N) - $start }")
    kill "$watcher"
    peak=$(sort -n memory | tail -1)
    return "$status"
}

for cache in empty filled; do
    watch "$dnnlua" "$@" detector train "$data" "$cfg"
    # Field 8 is an iteration's seconds, and field 10 the images so far.
    awk -v cache="$cache" -v seconds="$seconds" -v peak="$peak" '
        / avg loss, / { within += $8; images = $10 }
        END {
            printf "cache %s: %.0f img/s within iterations, compiling included; ", cache, images / within
            printf "%.0f img/s over all %.1f s; %d MiB by nvidia-smi\n", images / seconds, seconds, peak
        }' log
    "$dnnlua" "$@" detector map "$data" "$cfg" bccd/backup/yolov3-tiny-bccd_final.weights | tail -1
done

for precision in fp32 tf32 bf16 fp16; do
    watch "$dnnlua" --precision "$precision" "$bench/darknet_memory.lua" "$data" "$cfg"
    echo "$(cat log), $peak MiB by nvidia-smi"
done
