// Local response normalisation across channels, one pixel at a time. With s the scale,
//   y = x s^-beta    and    dx = dy s^-beta - 2 alpha beta / size * x * sum(dy y / s),
// where the sum runs over the channels whose windows hold this one.
#include <omp.h>

#include "cpu/kernels/real.h"

// out[c] is the sum of in[c - before] to in[c + after].
static inline void window_sums(const real *in, real *restrict out, int64_t channels, int before,
                               int after) {
    for (int64_t c = 0; c < channels; c++) out[c] = 0;
    for (int64_t shift = -before; shift <= after; shift++)
        for (int64_t c = dnn_max(0, -shift); c < dnn_min(channels, channels - shift); c++)
            out[c] += in[c + shift];
}

DNN_VECTORISED static void normalise(const dnn_op *op, int64_t pixel, real *restrict scratch) {
    const dnn_lrn *lrn = &op->lrn;
    int64_t channels = op->operands[0].shape[1];
    int before = lrn->size / 2, after = (lrn->size - 1) / 2;
    real k = (real)lrn->k, share = (real)(lrn->alpha / lrn->size), beta = (real)lrn->beta;
    real *terms = scratch, *scale = scratch + channels, *gain = scratch + 2 * channels;
    const real *x = (real *)dnn_tensor_data(&op->operands[0]) + pixel * channels;
    real *restrict out = (real *)dnn_tensor_data(&op->operands[op->count - 1]) + pixel * channels;
    for (int64_t c = 0; c < channels; c++) terms[c] = x[c] * x[c];
    window_sums(terms, scale, channels, before, after);
    for (int64_t c = 0; c < channels; c++) scale[c] = k + share * scale[c];
    for (int64_t c = 0; c < channels; c++) gain[c] = pow(scale[c], -beta);
    if (op->kind == DNN_LRN) {
        for (int64_t c = 0; c < channels; c++) out[c] = x[c] * gain[c];
        return;
    }
    const real *dy = (real *)dnn_tensor_data(&op->operands[1]) + pixel * channels;
    for (int64_t c = 0; c < channels; c++) terms[c] = dy[c] * x[c] * gain[c] / scale[c];
    window_sums(terms, out, channels, after, before);
    for (int64_t c = 0; c < channels; c++)
        out[c] = dy[c] * gain[c] - 2 * share * beta * x[c] * out[c];
}

static int64_t scratch_per_thread(const dnn_op *op) {
    return dnn_round_up(3 * op->operands[0].shape[1], 16);
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    step->workspace =
        (size_t)(omp_get_max_threads() * scratch_per_thread(&step->op)) * sizeof(real);
    return DNN_OK;
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    int64_t pixels = dnn_tensor_count(op->operands) / op->operands[0].shape[1];
#pragma omp parallel for
    for (int64_t pixel = 0; pixel < pixels; pixel++)
        normalise(op, pixel, (real *)workspace + omp_get_thread_num() * scratch_per_thread(op));
    return DNN_OK;
}

const dnn_primitive TYPED(dnn_cpu_lrn) = {.prepare = prepare, .run = run};
