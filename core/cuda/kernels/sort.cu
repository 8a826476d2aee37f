// Sorts that a block does by itself. Short rows go through a bitonic network in shared memory,
// several at a time. Where only a few places are wanted, a block picks the least of a row again and
// again instead. A row may be what select.cuh has left of a long one.
//
// sort.c defines the SPAN that a row fits into, and a block's THREADS and HELD entries.
#include "cuda/kernels/entries.cuh"
#if SELECTS
#include "cuda/kernels/select.cuh"
#endif

constexpr int EACH = HELD / THREADS;

// One entry in sixteen is skipped, so that threads whose entries lie side by side use all banks.
inline int spread(int index) { return index + index / 16; }

// Does the comparisons of a bitonic network that lie `gap`, 2 * `gap` and so on apart, in
// registers. The network's blocks of `size` go up and down in turn, except for a whole row.
template <int LEVELS> void compare(Entry *entries, int size, int gap) {
    constexpr int COUNT = 1 << LEVELS;
    for (int group = threadIdx.x; group < HELD / COUNT; group += THREADS) {
        const int first = (group & -gap) * COUNT + (group & (gap - 1));
        const bool goes_down = size < SPAN && first & size;
        Entry own[COUNT];
        UNROLLED (int i = 0; i < COUNT; i++) own[i] = entries[spread(first + i * gap)];
        UNROLLED (int half = COUNT / 2; half > 0; half /= 2)
            UNROLLED (int i = 0; i < COUNT; i++) {
                if (i & half) continue;
                const Entry a = own[i], b = own[i + half];
                if ((b < a) != goes_down) own[i] = b, own[i + half] = a;
            }
        UNROLLED (int i = 0; i < COUNT; i++) entries[spread(first + i * gap)] = own[i];
    }
    __syncthreads();
}

KERNEL __launch_bounds__(THREADS) sort_short(const gpu_sort_arguments arguments) {
    __shared__ Entry entries[HELD + HELD / 16];
    const i64 first = (i64)blockIdx.x * (HELD / SPAN);
    UNROLLED (int each = 0; each < EACH; each++) {
        const int i = each * THREADS + threadIdx.x;
        Entry own[1];
        Source(arguments, min(first + i / SPAN, arguments.rows - 1), arguments.from)
            .read(i % SPAN, 0, own);
        entries[spread(i)] = own[0];
    }
    __syncthreads();
    for (int size = 2; size <= SPAN; size *= 2) {
        int left = size;
        for (; left >= 8; left /= 8) compare<3>(entries, size, left / 8);
        if (left == 4) compare<2>(entries, size, 1);
        if (left == 2) compare<1>(entries, size, 1);
    }
    for (int i = threadIdx.x; i < HELD && first + i / SPAN < arguments.rows; i += THREADS)
        write_place(arguments, first + i / SPAN, i % SPAN, entries[spread(i)]);
}

template <class Bits> Bits shuffled(Bits entry, int gap) {
    return __shfl_xor_sync(~0u, entry, gap);
}
inline Wide shuffled(Wide entry, int gap) {
    return {shuffled(entry.rank, gap), shuffled(entry.place, gap)};
}

KERNEL __launch_bounds__(THREADS) pick_least(const gpu_sort_arguments arguments) {
    __shared__ Entry by_warp[2][THREADS / 32];
    Entry own[EACH];
    Source(arguments, blockIdx.x, arguments.from).read(threadIdx.x, THREADS, own);
    for (int turn = 0; turn < arguments.kept; turn++) {
        Entry least = own[0];
        UNROLLED (int i = 1; i < EACH; i++)
            if (own[i] < least) least = own[i];
        UNROLLED (int gap = 1; gap < 32; gap *= 2) {
            const Entry other = shuffled(least, gap);
            if (other < least) least = other;
        }
        if (threadIdx.x % 32 == 0) by_warp[turn % 2][threadIdx.x / 32] = least;
        __syncthreads();
        UNROLLED (int i = 0; i < THREADS / 32; i++)
            if (by_warp[turn % 2][i] < least) least = by_warp[turn % 2][i];
        UNROLLED (int i = 0; i < EACH; i++)
            if (place_of(own[i]) == place_of(least)) own[i] = filler();
        if (threadIdx.x == 0) write_place(arguments, blockIdx.x, turn, least);
    }
}
