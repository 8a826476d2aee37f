// What the kernels share that count entries by one of their bytes. Their blocks have a thread for
// each value of such a digit.
#pragma once

#include "cuda/kernels/entries.cuh"

constexpr int DIGITS = GPU_RADIX, WARPS = DIGITS / 32, PLACE_BYTES = ENTRY_BYTES / 2;

// Bytes count from the lowest of the place. The rank's follow, and only sizeof(T) of them differ.
template <class Bits> int digit_of(Bits entry, int byte) {
    return entry >> 8 * byte & (DIGITS - 1);
}
inline int digit_of(Wide entry, int byte) {
    return digit_of(byte < PLACE_BYTES ? entry.place : entry.rank, byte % PLACE_BYTES);
}

// The sum of the `own` of the block's earlier threads.
inline int sum_before(int own) {
    // It is read in vectors, which without this alignment would overlap its neighbours.
    alignas(16) __shared__ int by_warp[WARPS];
    int sum = own;
    UNROLLED (int gap = 1; gap < 32; gap *= 2) {
        const int other = __shfl_up_sync(~0u, sum, gap);
        if (threadIdx.x % 32 >= gap) sum += other;
    }
    if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    UNROLLED (int warp = 0; warp < WARPS; warp++)
        if (warp < threadIdx.x / 32) sum += by_warp[warp];
    return sum - own;
}

// The byte at which the `missing` least of the counted entries end.
struct Border {
    int digit, below, equal;
};

inline Border find_border(int count, int missing) {
    __shared__ Border border;
    const int below = sum_before(count);
    if (below < missing && missing <= below + count) border = {(int)threadIdx.x, below, count};
    __syncthreads();
    return border;
}

// The stretch of a row that a block has.
struct Part {
    i64 row, start, end;

    Part(const gpu_sort_arguments &arguments) {
        const unsigned parts = arguments.parts;
        row = blockIdx.x / parts, start = blockIdx.x % parts * arguments.span;
        end = min(start + arguments.span, arguments.length);
    }
};

// How often the thread's digit occurs in the block's row, and in its parts before the block's.
struct Totals {
    int in_row, in_earlier;
};

inline Totals sum_parts(const int *by_block, int parts) {
    const int own = blockIdx.x % parts;
    const int *counts = by_block + (i64)(blockIdx.x - own) * DIGITS + threadIdx.x;
    Totals totals = {0, 0};
    _Pragma("unroll 16") for (int part = 0; part < parts; part++) {
        const int count = counts[part * DIGITS];
        totals.in_row += count, totals.in_earlier += part < own ? count : 0;
    }
    return totals;
}
