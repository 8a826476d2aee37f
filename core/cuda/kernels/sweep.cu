// The sweep: groups of rows of lanes, as core/tensor/sweep.h describes. sweep_source.c defines the
// sizes and the lists of statements that complete this template.
//
// A thread keeps V neighbouring lanes and loops down the rows. So whatever depends only on the
// lane, such as batch norm's coefficients, is computed once and stays in registers, and so do the
// running sums. It fetches UNROLL rows before it uses any, to keep enough loads in flight.
//
// threadIdx.x runs across lanes, y down rows and z over groups.
#include "cuda/kernels/operands.cuh"

constexpr int RESULT_WIDTH = FOLDS_LANES ? 1 : V;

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
#define LOAD(k) o##k.get(in##k[u], i)
#define INDEX(k) o##k.offset(row, i)
#define CONSTANT(n) arguments.constants[n].value
#define VALUE(n, expression) \
    real t##n[V]; \
    EACH_LANE (i) t##n[i] = expression;
#define STORE(k, n) o##k.put(row, t##n);
#define FOLD(fold, n, IS_MAX) \
    EACH_LANE (i) latest[fold][i] = Fold<IS_MAX>::join(latest[fold][i], t##n[i]);
#define START(fold, operand, T, IS_MAX) \
    EACH_LANE (i) latest[fold][i] = Fold<IS_MAX>::start();
#define JOIN(fold, operand, T, IS_MAX) \
    EACH_LANE (i) totals[fold][i] = Fold<IS_MAX>::join(totals[fold][i], latest[fold][i]);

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
        EACH_OPERAND(OPERAND)
        FIXED_LOADS(FETCH)
        FIXED_VALUES
        _Pragma("unroll 1") for (int first = self.split * blockDim.y + threadIdx.y; first < rows;
                                 first += UNROLL * step) {
            UNROLLED (int u = 0; u < UNROLL; u++) {
                const int row = first + u * step;
                if (row < rows) {
                    ROW_LOADS(FETCH)
                }
            }
            // Many rows are summed first, so that a long sum of like squares rounds without a bias.
            constexpr bool IS_BATCHED = SUMS_SQUARES && UNROLL > 1;
            real batch[FOLDS + 1][V], (&latest)[FOLDS + 1][V] = IS_BATCHED ? batch : totals;
            if constexpr (IS_BATCHED) {
                EACH_FOLD(START)
            }
            UNROLLED (int u = 0; u < UNROLL; u++) {
                const int row = first + u * step;
                if (row < rows) {
                    ROW_VALUES
                    ROW_RESULTS
                }
            }
            if constexpr (IS_BATCHED) {
                EACH_FOLD(JOIN)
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
