#!/bin/sh
# memory.sh DNNLUA: the time and peak memory of steps under other settings, as lines of JSON.
set -u

dnnlua=$1

row() {
    printf '%s: ' "$*"
    "$dnnlua" time --json --model "$@" 2>&1
}

for net in "resnet50 --batch 256" "seresnext50_32x4d --classes 178 --batch 128"; do
    for setting in "" --recompute "--precision fp16" "--precision tf32" --forward-only; do
        # shellcheck disable=SC2086
        row $net $setting
    done
done
row senet154 --batch 32 --memory-limit 8
row senet154 --batch 1
row resnet50 --batch 256 --deterministic
row seresnext50_32x4d --classes 178 --batch 32
row seresnext50_32x4d --batch 1 --forward-only
row mobilenetv2_100 --batch 256
row mobilenetv2_100 --batch 256 --precision tf32
