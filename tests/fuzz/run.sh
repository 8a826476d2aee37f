#!/bin/bash
# run.sh BUILD SECONDS SEED [READER...]: fuzzes each reader for so many seconds, with libFuzzer if
# its parser is in C, and by mutating whole files in any case. Findings stay in BUILD/fuzz/work.
set -euo pipefail

build=$(realpath "$1") seconds=$2 seed=$3 && shift 3
work=$build/fuzz/work
export OMP_NUM_THREADS=1

mutation() { "$build/bin/dnnlua" tests/fuzz/mutation.lua "$@"; }

# What libFuzzer has learnt stays in a corpus for the next run.
fuzz_parser() (
    mutation "$work" "$1" --seeds-only
    mkdir -p "$build/fuzz/corpus/$1"
    cd "$work/$1"
    FUZZ_PARSER=$1 "$build/fuzz/parsers" -seed="$seed" -max_total_time="$seconds" -timeout=20 \
        -malloc_limit_mb=256 "$build/fuzz/corpus/$1" seeds 2>log || { tail -n 60 log && exit 1; }
    echo "$1, in C: $(tail -n 1 log)"
)

echo "Seed $seed."
rm -rf "$work"
for parser in image datum lmdb; do
    if [[ $# == 0 || " $* " == *" $parser "* ]]; then fuzz_parser $parser; fi
done
ulimit -v 2000000
mutation "$work/mutation" --seed "$seed" --seconds "$seconds" "$@"
