// Shortens long rows of which a small share, but over a thousand places, are wanted. Each pass
// counts one byte of the ranks, from the highest, and so finds that byte of the rank at which the
// `kept` least end. Those are then copied in the row's order, which keeps the radix sort stable.
//
// radix.cu includes this file, after its EACH, TILE and PASSES.
#pragma once

#include "cuda/kernels/digits.cuh"

inline u64 rank_in(Wide entry) { return entry.rank; }
template <class Bits> u64 rank_in(Bits entry) { return entry >> 8 * PLACE_BYTES; }

// Adds the byte that the last pass counted to what the block knew before.
inline gpu_cutoff refine(const gpu_sort_arguments &arguments) {
    __shared__ gpu_cutoff refined;
    if (arguments.pass == 0) return {0, (int)arguments.kept, 0, 0};
    const gpu_cutoff known = arguments.cutoffs[blockIdx.x];
    const Totals totals = sum_parts(arguments.last_counts, arguments.parts);
    const Border border = find_border(totals.in_row, known.missing);
    const int below = sum_before(totals.in_earlier);
    if (threadIdx.x == border.digit)
        refined = {known.rank << 8 | border.digit, known.missing - border.below,
                   known.below + below, totals.in_earlier};
    __syncthreads();
    return refined;
}

// Counts the next byte of the entries whose higher bytes are the cutoff's.
KERNEL __launch_bounds__(DIGITS) count_undecided(const gpu_sort_arguments arguments) {
    __shared__ int counts[DIGITS];
    const Part part(arguments);
    const gpu_cutoff cutoff = refine(arguments);
    if (threadIdx.x == 0) arguments.cutoffs[blockIdx.x] = cutoff;
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (i64 first = part.start + threadIdx.x; first < part.end; first += TILE) {
        Entry own[EACH];
        Source(arguments, part.row, nullptr).read(first, DIGITS, own);
        UNROLLED (int i = 0; i < EACH; i++) {
            const u64 high = rank_in(own[i]) >> 8 * (PASSES - 1 - arguments.pass);
            if (high / DIGITS == cutoff.rank && first + i * DIGITS < part.end)
                atomicAdd(&counts[high % DIGITS], 1);
        }
    }
    __syncthreads();
    arguments.counts[thread_item()] = counts[threadIdx.x];
}

KERNEL __launch_bounds__(DIGITS) keep_least(const gpu_sort_arguments arguments) {
    constexpr int EQUAL = 2 * TILE; // One sum counts a tile's lesser and its equal entries.
    __shared__ int in_tile;
    const Part part(arguments);
    gpu_cutoff cutoff = refine(arguments);
    Entry *out = (Entry *)arguments.to + part.row * arguments.kept;
    for (i64 tile = part.start; tile < part.end; tile += TILE) {
        const i64 first = tile + threadIdx.x * EACH;
        Entry own[EACH];
        Source(arguments, part.row, nullptr).read(first, 1, own);
        // Fillers may count as equal, but only after all the entries that are missing.
        int count = 0;
        UNROLLED (int i = 0; i < EACH; i++)
            count += rank_in(own[i]) == cutoff.rank ? EQUAL : rank_in(own[i]) < cutoff.rank;
        const int before = sum_before(count);
        if (threadIdx.x == DIGITS - 1) in_tile = before + count;
        int below = cutoff.below + before % EQUAL, equal = cutoff.equal + before / EQUAL;
        UNROLLED (int i = 0; i < EACH; i++) {
            const bool is_below = rank_in(own[i]) < cutoff.rank;
            const bool is_equal = rank_in(own[i]) == cutoff.rank;
            if (is_below || (is_equal && equal < cutoff.missing))
                out[below + min(equal, cutoff.missing)] = own[i];
            below += is_below, equal += is_equal;
        }
        __syncthreads();
        cutoff.below += in_tile % EQUAL, cutoff.equal += in_tile / EQUAL;
    }
}
