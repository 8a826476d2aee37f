// The sort of long rows: a stable pass for each byte of the ranks, from the lowest. A block takes a
// part of a row, and has a thread for each value of a byte. It needs to know how often each value
// occurs in the row's other parts, so those are counted by a launch of their own.
//
// sort.c defines IS_CUT, which says that the rows are what cutoff.cuh has left of longer ones.
#include "cuda/kernels/digits.cuh"

constexpr int EACH = GPU_RADIX_EACH, TILE = DIGITS * EACH, PASSES = sizeof(T);

#if IS_CUT
#include "cuda/kernels/cutoff.cuh"
#endif

// A block's work in one pass. Entries go back and forth between two buffers.
struct Pass : Part {
    const gpu_sort_arguments &arguments;
    int number;

    Pass(const gpu_sort_arguments &given, int pass) : Part(given), arguments(given), number(pass) {}

    void *buffer(int pass) const { return pass % 2 ? arguments.from : arguments.to; }
    int digit(Entry entry) const { return digit_of(entry, PLACE_BYTES + number); }

    // Each warp has a stretch of the tile, which its lanes take in turns.
    static int place(int i) { return (threadIdx.x / 32 * EACH + i) * 32 + threadIdx.x % 32; }

    void read(i64 tile, Entry (&own)[EACH]) const {
        Source(arguments, row, number > 0 || IS_CUT ? buffer(number + 1) : nullptr)
            .read(tile + place(0), 32, own);
    }

    void write(int position, Entry entry) const {
        if (number == PASSES - 1) write_place(arguments, row, position, entry);
        else ((Entry *)buffer(number))[row * arguments.length + position] = entry;
    }
};

// How often the thread's digit occurs in the block's part.
inline int count_digit(const Pass &pass) {
    __shared__ int counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (i64 tile = pass.start; tile < pass.end; tile += TILE) {
        Entry own[EACH];
        pass.read(tile, own);
        UNROLLED (int i = 0; i < EACH; i++)
            if (tile + pass.place(i) < pass.end) atomicAdd(&counts[pass.digit(own[i])], 1);
    }
    __syncthreads();
    return counts[threadIdx.x];
}

// How many of a warp's earlier entries have this digit. `seen` counts those of earlier calls.
inline int count_equals_before(int digit, int *seen) {
    unsigned equals = ~0u;
    UNROLLED (int bit = 1; bit < DIGITS; bit *= 2) {
        const unsigned have = __ballot_sync(~0u, digit & bit);
        equals &= digit & bit ? have : ~have;
    }
    const int lane = threadIdx.x % 32, before = seen[digit] + __popc(equals & ((1u << lane) - 1));
    __syncwarp();
    if (equals >> lane == 1) seen[digit] = before + 1;
    __syncwarp();
    return before;
}

// Moves the part's entries, of which those with the thread's digit go to `next` and on. A tile is
// first ordered in shared memory, so that neighbouring threads write neighbouring entries.
inline void distribute(const Pass &pass, int next) {
    __shared__ Entry ordered[TILE];
    __shared__ int by_warp[WARPS][DIGITS], moves[DIGITS];
    int *of_warp = by_warp[threadIdx.x / 32];
    for (i64 tile = pass.start; tile < pass.end; tile += TILE) {
        Entry own[EACH];
        pass.read(tile, own);
        UNROLLED (int warp = 0; warp < WARPS; warp++) by_warp[warp][threadIdx.x] = 0;
        __syncthreads();
        int before[EACH];
        UNROLLED (int i = 0; i < EACH; i++)
            before[i] = count_equals_before(pass.digit(own[i]), of_warp);
        __syncthreads();

        // The counts become the positions at which each warp's entries of a digit start.
        int starts[WARPS], count = 0;
        UNROLLED (int warp = 0; warp < WARPS; warp++)
            starts[warp] = count, count += by_warp[warp][threadIdx.x];
        const int first = sum_before(count);
        UNROLLED (int warp = 0; warp < WARPS; warp++)
            by_warp[warp][threadIdx.x] = first + starts[warp];
        moves[threadIdx.x] = next - first, next += count;
        __syncthreads();

        UNROLLED (int i = 0; i < EACH; i++)
            ordered[of_warp[pass.digit(own[i])] + before[i]] = own[i];
        __syncthreads();
        UNROLLED (int i = 0; i < EACH; i++) {
            const int at = i * DIGITS + threadIdx.x;
            if (tile + at < pass.end) pass.write(moves[pass.digit(ordered[at])] + at, ordered[at]);
        }
    }
}

KERNEL __launch_bounds__(DIGITS) count_parts(const gpu_sort_arguments arguments) {
    arguments.counts[thread_item()] = count_digit(Pass(arguments, arguments.pass));
}

KERNEL __launch_bounds__(DIGITS) move_parts(const gpu_sort_arguments arguments) {
    const Totals totals = sum_parts(arguments.counts, arguments.parts);
    distribute(Pass(arguments, arguments.pass), sum_before(totals.in_row) + totals.in_earlier);
}

// A block that has a whole row waits for no other, so it makes all passes.
KERNEL __launch_bounds__(DIGITS) sort_whole(const gpu_sort_arguments arguments) {
    ROLLED (int number = 0; number < PASSES; number++) {
        const Pass pass(arguments, number);
        distribute(pass, sum_before(count_digit(pass)));
    }
}
