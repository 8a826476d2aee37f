// What the kernels of a sweep share: their arguments, cursors into their operands, and the joining
// of folds. Blocks that share a fold each write their part, and `finish` joins the parts in a fixed
// order, so results repeat bit for bit.
#pragma once

#include "cuda/kernels/functions.cuh"

// Every field takes eight bytes, which is how sweep.c writes them.
struct Operand {
    void *data;
    i64 origin, row, lane, outer[OUTER];
};

struct Arguments {
    i64 rows, vectors, tiles, splits, groups, folded_groups, parts;
    real *partials;
    i64 outer_shape[OUTER];
    Operand operands[OPERANDS];
    struct alignas(8) {
        real value;
    } constants[CONSTANTS];
};

// Where a thread's lanes lie in one operand.
struct Place {
    const Operand &operand;
    i64 start;

    Place(const Arguments &arguments, int index, unsigned group, i64 lane)
        : operand(arguments.operands[index]), start(operand.origin + lane * operand.lane) {
        UNROLLED (int dim = OUTER - 1; dim > 0; dim--) {
            unsigned size = arguments.outer_shape[dim];
            start += group % size * operand.outer[dim];
            group /= size;
        }
        start += group * operand.outer[0];
    }

    i64 offset(int row, int i = 0) const {
        return start + (i64)row * (int)operand.row + i * operand.lane;
    }
    unsigned long long key() const { return *(const unsigned long long *)operand.data; }
};

template <class T, Access ACCESS> struct Cursor : Place {
    using Place::Place;
    static constexpr int WIDTH = ACCESS == DENSE ? V : 1, PACKS = ACCESS == STRIDED ? V : 1;
    struct Row {
        Pack<T, WIDTH> packs[PACKS];
    };

    T *at(int row, int i) const {
        return (T *)operand.data + (ACCESS == DENSE ? offset(row) + i : offset(row, i));
    }

    // `skip` moves on by so many lanes.
    void fetch(int row, Row &out, int skip = 0) const {
        UNROLLED (int i = 0; i < PACKS; i++) out.packs[i] = Pack<T, WIDTH>::load(at(row, skip + i));
    }

    static real get(const Row &in, int i) { return in.packs[i % PACKS][i % WIDTH]; }

    void put(int row, const real *values, int skip = 0) const {
        UNROLLED (int i = 0; i < PACKS; i++)
            Pack<T, WIDTH>::of(values + i).store(at(row, skip + i));
    }
};

// Masks are only written densely, with V = 8: a byte for each thread.
template <Access ACCESS> struct Cursor<bit, ACCESS> : Place {
    using Place::Place;
    typedef unsigned Row;

    u8 *at(int row, int i) const { return (u8 *)operand.data + (offset(row, i) >> 3); }

    void fetch(int row, Row &out, int skip = 0) const {
        out = ACCESS == DENSE ? *at(row, skip) : 0;
        if (ACCESS != DENSE)
            EACH_LANE (i) out |= (*at(row, skip + i) >> (offset(row, skip + i) & 7) & 1) << i;
    }

    static real get(Row in, int i) { return in & 1 << i ? 1 : 0; }

    void put(int row, const real *values, int skip = 0) const {
        static_assert(ACCESS == DENSE && V == 8);
        Pack<bit, 8>::of(values).store((bit *)at(row, skip));
    }
};

template <bool IS_MAX> struct Fold {
    static real start() { return IS_MAX ? -__uint_as_float(0x7f800000) : 0; }
    static real join(real a, real b) { return IS_MAX ? do_max(a, b) : a + b; }

    // Leaves the totals over threadIdx.y in the threads at y = 0.
    template <int N> static void across_rows(real *totals, real (*shared)[THREADS]) {
        int self = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        for (int half = 1 << (32 - __clz(blockDim.y - 1)) >> 1; half > 0; half /= 2) {
            if (threadIdx.y >= half && threadIdx.y < 2 * half)
                UNROLLED (int i = 0; i < N; i++) shared[i][self] = totals[i];
            __syncthreads();
            if (threadIdx.y < half && threadIdx.y + half < blockDim.y)
                UNROLLED (int i = 0; i < N; i++)
                    totals[i] = join(totals[i], shared[i][self + half * blockDim.x]);
        }
    }
};

inline i64 result_lanes(const Arguments &arguments) {
    return FOLDS_LANES ? 1 : arguments.vectors * V;
}

// The partial results are [fold, kept group, part, lane].
inline real *partials(const Arguments &arguments, int fold, unsigned kept, i64 part) {
    unsigned kept_groups = (unsigned)arguments.groups / (unsigned)arguments.folded_groups;
    return arguments.partials +
           (((i64)fold * kept_groups + kept) * arguments.parts + part) * result_lanes(arguments);
}

#if FOLDS > 0
// A block finishes a few lanes of one kept group: threadIdx.x runs across them and y over parts.
KERNEL finish(IN_PLACE Arguments arguments) {
    __shared__ real shared[FOLDS][1][THREADS];
    const i64 lanes = result_lanes(arguments);
    const unsigned tiles = (lanes + blockDim.x - 1) / blockDim.x, kept = blockIdx.x / tiles;
    const i64 lane = (i64)(blockIdx.x % tiles) * blockDim.x + threadIdx.x;
    real totals[FOLDS];
#define X(fold, operand, T, IS_MAX) totals[fold] = Fold<IS_MAX>::start();
    EACH_FOLD(X)
#undef X
    _Pragma("unroll 4") for (i64 part = threadIdx.y; lane < lanes && part < arguments.parts;
                             part += blockDim.y) {
#define X(fold, operand, T, IS_MAX) \
    totals[fold] = Fold<IS_MAX>::join(totals[fold], partials(arguments, fold, kept, part)[lane]);
        EACH_FOLD(X)
#undef X
    }
#define X(fold, operand, T, IS_MAX) \
    Fold<IS_MAX>::across_rows<1>(&totals[fold], shared[fold]); \
    if (threadIdx.y == 0 && lane < lanes) \
        write_one( \
            Cursor<T, STRIDED>(arguments, operand, kept * arguments.folded_groups, lane).at(0, 0), \
            totals[fold]);
    EACH_FOLD(X)
#undef X
}
#endif
