// What the sorts put in order. An entry is a key's rank among all numbers, followed by its place,
// so entries are distinct, and any way of ordering them gives the same, stable result.
//
// Keys are [outer, length, INNER], with a row for each outer and inner index. sort.c defines INNER,
// the dtype T, ENTRY_BYTES and IS_DESCENDING.
#pragma once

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
    } else if constexpr (sizeof(T) == 2) {
        return (u64)rank_of<unsigned short>(own.word[0], is_nan) << 32 | place;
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

typedef decltype(entry_of(nullptr, 0)) Entry;

// It stands for what lies past the end of a row, and comes after all others.
inline Entry filler() {
    Entry entry;
    fill(entry);
    return entry;
}

// Where a row starts in a tensor [outer, length, INNER].
inline i64 start_of(i64 row, i64 length) { return row / INNER * length * INNER + row % INNER; }

// A row as a pass reads it: from the keys, or from the entries that an earlier pass left.
struct Source {
    const T *keys;
    const Entry *entries;
    i64 length;

    Source(const gpu_sort_arguments &arguments, i64 row, const void *from)
        : keys((const T *)arguments.keys + start_of(row, arguments.length)),
          entries(from ? (const Entry *)from + row * arguments.length : nullptr),
          length(arguments.length) {}

    // Reads entries that lie `gap` apart.
    template <int N> void read(i64 first, int gap, Entry (&out)[N]) const {
        if (entries) {
            UNROLLED (int i = 0; i < N; i++)
                out[i] = first + i * gap < length ? entries[first + i * gap] : filler();
            return;
        }
        // Every load is made, so that none waits for the one before.
        UNROLLED (int i = 0; i < N; i++) {
            const i64 place = first + i * gap;
            out[i] = entry_of(keys + min(place, length - 1) * INNER, place);
        }
        UNROLLED (int i = 0; i < N; i++)
            if (first + i * gap >= length) out[i] = filler();
    }
};

inline void write_place(const gpu_sort_arguments &arguments, i64 row, i64 position, Entry entry) {
    if (position >= arguments.kept) return;
    arguments.places[start_of(row, arguments.kept) + position * INNER] = place_of(entry) + 1;
}
