// Shortens long rows of which only the first places are wanted. A block finds the `kept` least of
// its part of a row, and leaves them in any order for the next pass.
//
// It counts the entries by their highest byte. Those below the byte at which the count reaches
// `kept` are taken, those above it are dropped, and the next byte decides among the others.
#pragma once

#include "cuda/kernels/digits.cuh"

KERNEL __launch_bounds__(DIGITS) select_least(const gpu_sort_arguments arguments) {
    constexpr int EACH = GPU_SELECTED_SPAN / DIGITS;
    __shared__ int counts[DIGITS], written;
    const unsigned parts = arguments.parts, row = blockIdx.x / parts, part = blockIdx.x % parts;
    const i64 start = (i64)part * GPU_SELECTED_SPAN;
    const int length = min(arguments.length - start, (i64)GPU_SELECTED_SPAN);
    Entry own[EACH];
    Source(arguments, row, arguments.from).read(start + threadIdx.x, DIGITS, own);

    // These have a bit for each of the thread's entries.
    unsigned open = (1u << (length - (int)threadIdx.x + DIGITS - 1) / DIGITS) - 1, taken = 0;
    int missing = min(length, (int)arguments.kept);
    if (threadIdx.x == 0) written = 0;
    for (int byte = PLACE_BYTES + sizeof(T) - 1; missing > 0; byte--) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        UNROLLED (int i = 0; i < EACH; i++)
            if (open >> i & 1) atomicAdd(&counts[digit_of(own[i], byte)], 1);
        __syncthreads();
        const Border border = find_border(counts[threadIdx.x], missing);
        UNROLLED (int i = 0; i < EACH; i++) {
            const int digit = digit_of(own[i], byte);
            if (digit < border.digit) taken |= open & 1 << i;
            if (digit != border.digit) open &= ~(1 << i);
        }
        missing -= border.below;
        if (missing == border.equal) taken |= open, missing = 0;
    }

    Entry *out = (Entry *)arguments.to + row * arguments.next_length + part * arguments.kept;
    if (taken) out += atomicAdd(&written, __popc(taken));
    UNROLLED (int i = 0; i < EACH; i++)
        if (taken >> i & 1) *out++ = own[i];
}
