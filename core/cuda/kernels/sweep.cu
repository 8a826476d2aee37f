// The sweep: groups of rows of lanes, as core/tensor/sweep.h describes. sweep_source.c defines the
// sizes and the bodies (BEFORE_ROWS, FETCH_ROW, EACH_ROW, EACH_FOLD) that complete this template.
//
// A thread keeps V neighbouring lanes and loops down the rows. So whatever depends only on the
// lane, such as batch norm's coefficients, is computed once and stays in registers, and so do the
// running sums. It fetches UNROLL rows before it uses any, to keep enough loads in flight.
//
// threadIdx.x runs across lanes, y down rows and z over groups. Blocks that share a sum each write
// their part, and `finish` adds the parts in a fixed order: results repeat bit for bit.
#include "cuda/kernels/pack.cuh"
#include "tensor/scalar.h"

#define X(name, arity, expression) \
    inline real do_##name(real a, real b = 0, real c = 0) { return expression; }
DNN_FUNCTIONS(X)
#undef X

struct bit;
enum Access { DENSE, BROADCAST, STRIDED };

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

#define EACH_LANE(i) UNROLLED (int i = 0; i < V; i++)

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

    T *at(int row, int i) const { return (T *)operand.data + offset(row, i); }

    void fetch(int row, Row &out) const {
        UNROLLED (int i = 0; i < PACKS; i++) out.packs[i] = Pack<T, WIDTH>::load(at(row, i));
    }

    static real get(const Row &in, int i) { return in.packs[i % PACKS][i % WIDTH]; }

    void put(int row, const real *values) const {
        UNROLLED (int i = 0; i < PACKS; i++) Pack<T, WIDTH>::of(values + i).store(at(row, i));
    }
};

// Masks are only written densely, with V = 8: a byte for each thread.
template <Access ACCESS> struct Cursor<bit, ACCESS> : Place {
    using Place::Place;
    typedef unsigned Row;

    u8 *at(int row, int i) const { return (u8 *)operand.data + (offset(row, i) >> 3); }

    void fetch(int row, Row &out) const {
        out = ACCESS == DENSE ? *at(row, 0) : 0;
        if (ACCESS != DENSE)
            EACH_LANE (i) out |= (*at(row, i) >> (offset(row, i) & 7) & 1) << i;
    }

    static real get(Row in, int i) { return in & 1 << i ? 1 : 0; }

    void put(int row, const real *values) const {
        static_assert(ACCESS == DENSE && V == 8);
        unsigned bits = 0;
        EACH_LANE (i) bits |= values[i] != 0 ? 1 << i : 0;
        *at(row, 0) = bits;
    }
};

template <bool IS_MAX> struct Fold {
    static real start() { return IS_MAX ? -__uint_as_float(0x7f800000) : 0; }
    static real join(real a, real b) { return IS_MAX ? do_max(a, b) : a + b; }

    // Leaves the totals over threadIdx.y, whose extent is a power of two, in the threads at y = 0.
    template <int N> static void across_rows(real *totals, real (*shared)[THREADS]) {
        int self = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        for (int half = blockDim.y / 2; half > 0; half /= 2) {
            if (threadIdx.y >= half && threadIdx.y < 2 * half)
                UNROLLED (int i = 0; i < N; i++) shared[i][self] = totals[i];
            __syncthreads();
            if (threadIdx.y < half)
                UNROLLED (int i = 0; i < N; i++)
                    totals[i] = join(totals[i], shared[i][self + half * blockDim.x]);
        }
    }
};

constexpr int RESULT_WIDTH = FOLDS_LANES ? 1 : V;

inline i64 result_lanes(const Arguments &arguments) {
    return FOLDS_LANES ? 1 : arguments.vectors * V;
}

// The partial results are [fold, kept group, part, lane].
inline real *partials(const Arguments &arguments, int fold, unsigned kept, i64 part) {
    unsigned kept_groups = (unsigned)arguments.groups / (unsigned)arguments.folded_groups;
    return arguments.partials +
           (((i64)fold * kept_groups + kept) * arguments.parts + part) * result_lanes(arguments);
}

struct Thread {
    unsigned group, split;
    i64 vector;
    bool is_active;
};

template <class T, bool IS_MAX>
void deliver(const Arguments &arguments, const Thread &self, int fold, int operand, real *totals,
             real (*shared)[THREADS]) {
    if (FOLDS_LANES)
        UNROLLED (int i = 1; i < V; i++) totals[0] = Fold<IS_MAX>::join(totals[0], totals[i]);
    Fold<IS_MAX>::template across_rows<RESULT_WIDTH>(totals, shared);
    __syncthreads(); // the next fold uses the same shared memory
    if (threadIdx.y > 0 || !self.is_active) return;
    if (arguments.parts == 1) {
        Cursor<T, STRIDED> result(arguments, operand, self.group, self.vector * V);
        UNROLLED (int i = 0; i < RESULT_WIDTH; i++) write_one(result.at(0, i), totals[i]);
        return;
    }
    unsigned folded = arguments.folded_groups;
    i64 part = self.group % folded * arguments.splits + self.split;
    if (FOLDS_LANES) part = part * arguments.vectors + self.vector;
    real *out = partials(arguments, fold, self.group / folded, part);
    Pack<real, RESULT_WIDTH>::of(totals).store(FOLDS_LANES ? out : out + self.vector * V);
}

// The statements of the generated bodies. `k` numbers an operand and `n` an instruction.
#define OPERAND(k, T, ACCESS) \
    const Cursor<T, ACCESS> o##k(arguments, k, self.group, self.vector *V); \
    Cursor<T, ACCESS>::Row in##k[UNROLL];
#define FETCH(k) o##k.fetch(row, in##k[u]);
#define VALUE(n, expression) \
    real t##n[V]; \
    EACH_LANE (i) t##n[i] = expression;
#define STORE(k, n) o##k.put(row, t##n);
#define FOLD(fold, n, IS_MAX) \
    EACH_LANE (i) totals[fold][i] = Fold<IS_MAX>::join(totals[fold][i], t##n[i]);

KERNEL __launch_bounds__(THREADS, 2) sweep(IN_PLACE Arguments arguments) {
    const unsigned tiles = arguments.tiles, splits = arguments.splits;
    Thread self;
    self.vector = (i64)(blockIdx.x % tiles) * blockDim.x + threadIdx.x;
    self.split = blockIdx.x / tiles % splits;
    self.group = blockIdx.x / tiles / splits * blockDim.z + threadIdx.z;
    self.is_active = self.vector < arguments.vectors && self.group < arguments.groups;

    real totals[FOLDS + 1][V];
#define X(fold, operand, T, IS_MAX) \
    EACH_LANE (i) totals[fold][i] = Fold<IS_MAX>::start();
    EACH_FOLD(X)
#undef X

    if (self.is_active) {
        const int rows = arguments.rows, step = splits * blockDim.y, row = 0, u = 0;
        BEFORE_ROWS
        _Pragma("unroll 1") for (int first = self.split * blockDim.y + threadIdx.y; first < rows;
                                 first += UNROLL * step) {
            UNROLLED (int u = 0; u < UNROLL; u++) {
                const int row = first + u * step;
                if (row < rows) {
                    FETCH_ROW
                }
            }
            UNROLLED (int u = 0; u < UNROLL; u++) {
                const int row = first + u * step;
                if (row < rows) {
                    EACH_ROW
                }
            }
        }
    }

#if FOLDS > 0
    __shared__ real shared[RESULT_WIDTH][THREADS];
#define X(fold, operand, T, IS_MAX) \
    deliver<T, IS_MAX>(arguments, self, fold, operand, totals[fold], shared);
    EACH_FOLD(X)
#undef X
#endif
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
