// A stable sort, or just its first places. An entry is a key's rank among all numbers, followed by
// its place, so entries are distinct and any way of ordering them gives the same result.
//
// Rows are cut into runs of SPAN entries. A block sorts a run in shared memory, or several if they
// are short; where only a few places are wanted, it picks the least again and again instead. Runs
// are then merged in pairs, and never keep more entries than are wanted in the end.
//
// sort.c defines the dtype T, SPAN, a block's THREADS and HELD entries, ENTRY_BYTES,
// IS_DESCENDING, the size INNER, and whether a row is one run.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

typedef unsigned long long u64;

// An entry has as few bits as its rank and its place need, since comparing them is all the work.
struct Wide {
    u64 rank, place;
    bool operator<(const Wide &other) const {
        return rank < other.rank || (rank == other.rank && place < other.place);
    }
};

// NaN is the largest number, and the two zeros are equal.
template <class Bits> Bits rank_of(Bits bits, bool is_nan) {
    const Bits sign = (Bits)1 << (8 * sizeof(Bits) - 1);
    const Bits rank = is_nan ? ~(Bits)0 : bits == sign ? sign : bits & sign ? ~bits : bits | sign;
    return IS_DESCENDING ? ~rank : rank;
}

inline auto entry_of(const T *key, unsigned place) {
    const Pack<T, 1> own = Pack<T, 1>::load(key);
    const bool is_nan = own[0] != own[0];
    if constexpr (ENTRY_BYTES == 16) {
        return Wide{rank_of<u64>(__double_as_longlong(own[0]), is_nan), place};
    } else if constexpr (ENTRY_BYTES == 4) {
        return (unsigned)rank_of<unsigned short>(own.word[0], is_nan) << 16 | place;
    } else if constexpr (same<T, i32> || same<T, u8>) {
        return (u64)((int)own[0] ^ (IS_DESCENDING ? ~0u >> 1 : 1u << 31)) << 32 | place;
    } else {
        return (u64)rank_of(__float_as_uint(own[0]), is_nan) << 32 | place;
    }
}

inline int place_of(Wide entry) { return entry.place; }
inline int place_of(u64 entry) { return entry; }
inline int place_of(unsigned entry) { return entry & 0xffff; }
inline void fill(Wide &entry) { entry = {~0ull, ~0ull}; }
template <class Bits> void fill(Bits &entry) { entry = ~(Bits)0; }
template <class Bits> Bits shuffled(Bits entry, int gap) {
    return __shfl_xor_sync(~0u, entry, gap);
}
inline Wide shuffled(Wide entry, int gap) {
    return {shuffled(entry.rank, gap), shuffled(entry.place, gap)};
}

typedef decltype(entry_of(nullptr, 0)) Entry;
constexpr int EACH = HELD / THREADS;

// It fills the runs up, and comes after all others.
inline Entry filler() {
    Entry entry;
    fill(entry);
    return entry;
}

// Runs are numbered through all rows, of which there is one for each outer and inner index.
inline Entry read_entry(const gpu_sort_arguments &arguments, i64 run, int within) {
    const i64 runs = IS_ONE_RUN ? 1 : arguments.runs, row = run / runs;
    const i64 place = (run - row * runs) * SPAN + within;
    if (row >= arguments.rows || place >= arguments.length) return filler();
    const i64 at = (row / INNER * arguments.length + place) * INNER + row % INNER;
    return entry_of((const T *)arguments.keys + at, place);
}

inline void write_entry(const gpu_sort_arguments &arguments, i64 run, i64 within, Entry entry) {
    if (run >= arguments.rows * arguments.runs || within >= arguments.kept) return;
    if (arguments.runs > 1) ((Entry *)arguments.to)[run * arguments.kept + within] = entry;
    else
        arguments.places[(run / INNER * arguments.kept + within) * INNER + run % INNER] =
            place_of(entry) + 1;
}

// One entry in sixteen is skipped, so that threads whose entries lie side by side use all banks.
inline int spread(int index) { return index + index / 16; }

// Does the comparisons of a bitonic network that lie `gap`, 2 * `gap` and so on apart, in
// registers. The network's blocks of `size` go up and down in turn, except for a whole run.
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

KERNEL __launch_bounds__(THREADS) sort_runs(const gpu_sort_arguments arguments) {
    __shared__ Entry entries[HELD + HELD / 16];
    const i64 first = (i64)blockIdx.x * (HELD / SPAN);
    for (int i = threadIdx.x; i < HELD; i += THREADS)
        entries[spread(i)] = read_entry(arguments, first + i / SPAN, i % SPAN);
    __syncthreads();
    for (int size = 2; size <= SPAN; size *= 2) {
        int left = size;
        for (; left >= 8; left /= 8) compare<3>(entries, size, left / 8);
        if (left == 4) compare<2>(entries, size, 1);
        if (left == 2) compare<1>(entries, size, 1);
    }
    for (int i = threadIdx.x; i < HELD; i += THREADS)
        write_entry(arguments, first + i / SPAN, i % SPAN, entries[spread(i)]);
}

// A block has one run.
KERNEL __launch_bounds__(THREADS) pick_least(const gpu_sort_arguments arguments) {
    __shared__ Entry by_warp[2][THREADS / 32];
    Entry own[EACH];
    UNROLLED (int i = 0; i < EACH; i++)
        own[i] = read_entry(arguments, blockIdx.x, i * THREADS + threadIdx.x);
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
        if (threadIdx.x == 0) write_entry(arguments, blockIdx.x, turn, least);
    }
}

// A run that is being merged. Fillers follow its end.
struct Run {
    const Entry *entries;
    i64 length;

    Entry operator[](i64 i) const { return i < length ? entries[i] : filler(); }
};

// How many of the first `count` merged entries come from `a`, with its fillers.
inline i64 share_of(Run a, Run b, i64 count) {
    i64 low = max(count - b.length, 0ll), high = min(count, a.length);
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (b.entries[count - 1 - middle] < a.entries[middle]) high = middle;
        else low = middle + 1;
    }
    return low;
}

// A thread searches a pair of runs for where its part of the result starts, and merges from there.
KERNEL merge(const gpu_sort_arguments arguments) {
    const i64 parts = (arguments.kept + GPU_MERGE_EACH - 1) / GPU_MERGE_EACH;
    const i64 pair = thread_item() / parts, start = thread_item() % parts * GPU_MERGE_EACH;
    if (pair >= arguments.rows * arguments.runs) return;
    const i64 length = arguments.from_kept, first = pair % arguments.runs * 2;
    const Entry *runs = (const Entry *)arguments.from +
                        (pair / arguments.runs * arguments.from_runs + first) * length;
    const Run a = {runs, length}, b = {runs + length, first + 1 < arguments.from_runs ? length : 0};
    i64 i = share_of(a, b, start), j = start - i;
    Entry merged[GPU_MERGE_EACH];
    UNROLLED (Entry &next : merged) {
        const Entry of_a = a[i], of_b = b[j];
        if (of_b < of_a) next = of_b, j++;
        else next = of_a, i++;
    }
    UNROLLED (int k = 0; k < GPU_MERGE_EACH; k++)
        write_entry(arguments, pair, start + k, merged[k]);
}
