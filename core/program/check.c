#include "program/check.h"

#include <stdlib.h>

#include "optim/update.h"
#include "tensor/resample.h"
#include "tensor/sweep.h"

enum { LONGEST = 1 << 25, ANY_RANK = -1 };

static bool has_memory(const dnn_tensor *t) { return t->storage && t->dtype != DNN_BIT; }

// Whether so many bytes, so aligned, can be read where the tensor starts.
static bool starts_with(const dnn_tensor *t, int64_t bytes, int alignment) {
    return t->storage && t->offset % alignment == 0 &&
           bytes <= (int64_t)t->storage->bytes - t->offset;
}

// The kernels take these for dense, whatever their strides say.
static bool is_block(const dnn_tensor *t, dnn_dtype dtype, int rank) {
    return has_memory(t) && t->dtype == dtype && (rank == ANY_RANK || t->rank == rank) &&
           starts_with(t, dnn_dtype_bytes(dtype, dnn_tensor_count(t)), 1);
}

static bool holds(const dnn_tensor *t, dnn_dtype dtype, int64_t count) {
    return is_block(t, dtype, ANY_RANK) && dnn_tensor_count(t) == count;
}

static bool may_hold(const dnn_tensor *t, dnn_dtype dtype, int64_t count) {
    return !t->storage || holds(t, dtype, count);
}

static bool agree(const dnn_tensor *a, const dnn_tensor *b, int dims) {
    return a->rank == b->rank && memcmp(a->shape, b->shape, dims * sizeof *a->shape) == 0;
}

// An operand without memory is only counted through.
static bool can_count(const dnn_tensor *t) {
    for (int i = 0; i < t->rank; i++)
        if (fabs((double)t->stride[i] * (double)t->shape[i]) > 0x1p56) return false;
    return true;
}

static bool sweep_fits(const dnn_op *op) {
    const dnn_sweep *sweep = op->sweep;
    const dnn_tensor *t = op->operands;
    bool fits = sweep->store_count + sweep->fold_count > 0;
    if (dnn_has_lane_folds(sweep))
        fits &= t->rank > 0 && t->shape[t->rank - 1] <= DNN_MAX_FOLDED_LANES;
    for (int i = 0; i < op->count; i++) fits &= agree(&t[i], t, t->rank) && can_count(&t[i]);
    for (int i = 0; i < sweep->store_count; i++) fits &= has_memory(&t[sweep->stores[i].operand]);
    for (int i = 0; i < sweep->fold_count; i++) fits &= has_memory(&t[sweep->folds[i].operand]);
    for (int i = 0; i < sweep->instruction_count; i++) {
        const dnn_instruction *next = &sweep->instructions[i];
        if (next->opcode == DNN_LOAD) fits &= has_memory(&t[next->argument[0]]);
        if (next->opcode == DNN_RANDOM) fits &= starts_with(&t[next->argument[1]], 8, 8);
    }
    return fits;
}

static bool is_matrix(const dnn_tensor *t, dnn_dtype dtype) {
    return has_memory(t) && t->dtype == dtype && t->rank == 3 &&
           (!dnn_is_transposed(t) || t->stride[1] == 1 || t->shape[1] == 1);
}

static bool matmul_fits(const dnn_op *op) {
    const dnn_tensor *a = op->operands, *b = a + 1, *c = a + 2;
    return is_matrix(a, a->dtype) && is_matrix(b, a->dtype) && is_matrix(c, a->dtype) &&
           !dnn_is_transposed(c) && agree(a, c, 2) && agree(b, c, 1) &&
           a->shape[2] == b->shape[1] && b->shape[2] == c->shape[2];
}

// No backend on the host has this op, and the others check its operands as they choose a kernel.
static bool matmul_sum_fits(const dnn_op *op) { return false; }

static bool is_length(int number) { return number > 0 && number <= LONGEST; }

static bool window_fits(const dnn_window *window) {
    bool fits = window->groups > 0;
    for (int i = 0; i < 2; i++)
        fits &= is_length(window->size[i]) && is_length(window->stride[i]) &&
                is_length(window->dilation[i]) && labs(window->pad_before[i]) <= LONGEST &&
                labs(window->pad_after[i]) <= LONGEST;
    return fits;
}

static bool conv_fits(const dnn_op *op) {
    dnn_conv_roles t = dnn_conv_operands(op);
    const dnn_window *window = &op->window;
    dnn_dtype dtype = t.x->dtype;
    const int64_t *x = t.x->shape, *w = t.w->shape, *y = t.y->shape;
    return window_fits(window) && is_block(t.x, dtype, 4) && is_block(t.w, dtype, 4) &&
           is_block(t.y, dtype, 4) && x[0] == y[0] && w[0] == y[1] && w[0] % window->groups == 0 &&
           x[1] % window->groups == 0 && w[1] == x[1] / window->groups && w[2] == window->size[0] &&
           w[3] == window->size[1];
}

static bool pool_fits(const dnn_op *op) {
    dnn_pool_roles t = dnn_pool_operands(op);
    const dnn_tensor *all = op->operands;
    dnn_dtype dtype = t.x->dtype;
    if (!window_fits(&op->window) || !is_block(t.x, dtype, 4) || !is_block(t.y, dtype, 4) ||
        !agree(t.x, t.y, 2))
        return false;
    int64_t channels = t.x->shape[1], outputs = dnn_tensor_count(t.y);
    if (!t.places) return true;
    if (!holds(t.places, DNN_U8, outputs) && !holds(t.places, DNN_I32, outputs)) return false;
    if (!t.is_backward) return may_hold(&all[1], dtype, channels);
    return !t.forward_x || (holds(&all[2], dtype, dnn_tensor_count(t.x)) &&
                            holds(&all[3], dtype, channels) && holds(&all[4], dtype, channels));
}

static bool lrn_fits(const dnn_op *op) {
    const dnn_tensor *x = op->operands;
    bool fits = is_length(op->lrn.size) && is_block(x, x->dtype, 4);
    for (int i = 1; fits && i < op->count; i++) fits = holds(&x[i], x->dtype, dnn_tensor_count(x));
    return fits;
}

static bool indexing_fits(const dnn_op *op) {
    const dnn_tensor *from = op->operands, *indices = from + 1, *to = from + 2;
    return is_block(from, from->dtype, 3) && is_block(to, from->dtype, 3) && agree(from, to, 1) &&
           from->shape[2] == to->shape[2] &&
           holds(indices, DNN_I32, (op->kind == DNN_GATHER ? to : from)->shape[1]);
}

static bool blend_fits(const dnn_op *op) {
    const dnn_tensor *x = op->operands, *indices = x + 1, *weights = x + 2, *y = x + 3;
    return is_block(x, x->dtype, 3) && is_block(y, x->dtype, 3) && agree(x, y, 1) &&
           x->shape[2] == y->shape[2] && is_block(indices, DNN_I32, 2) &&
           indices->shape[0] == y->shape[1] && holds(weights, x->dtype, dnn_tensor_count(indices));
}

static bool sort_fits(const dnn_op *op) {
    const dnn_tensor *x = op->operands, *places = x + 1;
    return is_block(x, x->dtype, 3) && is_block(places, DNN_I32, 3) && agree(x, places, 1) &&
           x->shape[2] == places->shape[2] && places->shape[1] <= x->shape[1];
}

static bool scan_fits(const dnn_op *op) {
    const dnn_tensor *x = op->operands, *y = x + 1;
    return is_block(x, x->dtype, 3) && is_block(y, y->dtype, 3) && agree(x, y, 3);
}

// What the views say is checked when they are used.
static bool resample_fits(const dnn_op *op) {
    const dnn_tensor *pixels = op->operands, *views = pixels + 1, *y = pixels + 2;
    int rank = op->resample.is_shared ? 4 : ANY_RANK;
    return (is_block(pixels, DNN_U8, rank) || is_block(pixels, DNN_F32, rank)) &&
           is_block(y, DNN_F32, 4) &&
           starts_with(views, y->shape[0] * (int64_t)sizeof(dnn_view), _Alignof(dnn_view));
}

static bool update_fits(const dnn_op *op) {
    const dnn_tensor *t = op->operands;
    bool fits = starts_with(&t[DNN_CONTROL], sizeof(dnn_control), _Alignof(dnn_control));
    const dnn_update *update = op->update;
    for (int i = 0; i < update->option_count; i++)
        fits &= holds(&t[DNN_FIRST_OPTION + i], DNN_F32, 1);
    for (int i = 0; i < update->slot_count; i++) {
        const dnn_tensor *slot = dnn_update_slot(op, i);
        if (!is_block(&slot[DNN_GRADIENT], slot[DNN_GRADIENT].dtype, ANY_RANK)) return false;
        int64_t count = dnn_tensor_count(&slot[DNN_GRADIENT]);
        int body = update->slots[i].body;
        fits &= holds(&slot[DNN_STEPS], DNN_I32, 1) &&
                may_hold(&slot[DNN_WEIGHT], DNN_F32, count) &&
                may_hold(&slot[DNN_COPY], slot[DNN_COPY].dtype, count);
        if (body == DNN_NO_BODY) continue;
        fits &= has_memory(&slot[DNN_WEIGHT]);
        for (int k = 0; k < DNN_MAX_STATE; k++)
            fits &= k < update->bodies[body].state_count
                        ? holds(&slot[DNN_STATE + k], DNN_F32, count)
                        : !slot[DNN_STATE + k].storage;
    }
    return fits;
}

static const struct {
    int operands; // 0 for one or more
    bool (*fits)(const dnn_op *op);
} RULES[DNN_OP_KINDS] = {
    [DNN_SWEEP] = {0, sweep_fits},
    [DNN_MATMUL] = {3, matmul_fits},
    [DNN_MATMUL_SUM] = {6, matmul_sum_fits},
    [DNN_CONV] = {3, conv_fits},
    [DNN_CONV_DATA] = {3, conv_fits},
    [DNN_CONV_FILTER] = {3, conv_fits},
    [DNN_MAX_POOL] = {4, pool_fits},
    [DNN_MAX_POOL_GRAD] = {6, pool_fits},
    [DNN_AVG_POOL] = {2, pool_fits},
    [DNN_AVG_POOL_GRAD] = {2, pool_fits},
    [DNN_LRN] = {2, lrn_fits},
    [DNN_LRN_GRAD] = {3, lrn_fits},
    [DNN_GATHER] = {3, indexing_fits},
    [DNN_SCATTER] = {3, indexing_fits},
    [DNN_RESAMPLE] = {3, resample_fits},
    [DNN_BLEND] = {4, blend_fits},
    [DNN_SORT] = {2, sort_fits},
    [DNN_SCAN] = {2, scan_fits},
    [DNN_UPDATE] = {0, update_fits},
};

dnn_status dnn_op_check(const dnn_op *op, bool is_on_host) {
    if (!RULES[op->kind].fits) return DNN_OK; // its own `prepare` checks it
    int wanted = RULES[op->kind].operands;
    bool fits = wanted ? op->count == wanted : op->count > 0;
    if (fits && is_on_host) fits = RULES[op->kind].fits(op);
    return fits ? DNN_OK : dnn_fail("a step's operands do not fit its primitive");
}
