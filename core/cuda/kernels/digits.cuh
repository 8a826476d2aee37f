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
    __shared__ int by_warp[WARPS];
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
