// Running sums. They are kept in f64, so a long row of f32 is rounded only once.
#include "base/numbers.h"
#include "cpu/cpu.h"

enum { WIDTH = 64 }; // the rows that one task takes side by side

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_tensor *x = &step->op.operands[0], *y = &step->op.operands[1];
    const int64_t length = x->shape[1], inner = x->shape[2], tiles = dnn_ceil_div(inner, WIDTH);
    const void *in = dnn_tensor_data(x);
    void *out = dnn_tensor_data(y);
#pragma omp parallel for
    for (int64_t task = 0; task < x->shape[0] * tiles; task++) {
        int64_t first = task % tiles * WIDTH, width = dnn_min(WIDTH, inner - first);
        double sums[WIDTH] = {0};
        for (int64_t i = 0; i < length; i++) {
            int64_t place = step->op.is_reversed ? length - 1 - i : i;
            int64_t start = (task / tiles * length + place) * inner + first;
            for (int64_t k = 0; k < width; k++) {
                sums[k] += dnn_read_number(x->dtype, in, start + k);
                dnn_write_number(y->dtype, out, start + k, sums[k]);
            }
        }
    }
    return DNN_OK;
}

const dnn_primitive dnn_cpu_scan = {.run = run};
