// The reference convolution, for f64 and for builds without oneDNN. Its three forms are the same
// loops around another innermost statement. Threads split the images, or for the filter's
// gradient the filters, so that no two write the same element.
#include "cpu/kernels/real.h"

// One output element, one tap of its filter, and the channels of its group.
static inline void multiply(dnn_op_kind kind, real *restrict x, real *restrict w, real *restrict y,
                            int64_t channels) {
    if (kind == DNN_CONV) {
        real sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t c = 0; c < channels; c++) sum += x[c] * w[c];
        *y += sum;
    } else if (kind == DNN_CONV_DATA) {
        for (int64_t c = 0; c < channels; c++) x[c] += *y * w[c];
    } else {
        for (int64_t c = 0; c < channels; c++) w[c] += *y * x[c];
    }
}

// One image and one filter.
DNN_VECTORISED static void convolve(const dnn_op *op, int64_t image, int64_t filter) {
    const dnn_conv_roles t = dnn_conv_operands(op);
    const dnn_window *window = &op->window;
    int64_t height = t.x->shape[2], width = t.x->shape[3], inputs = t.x->shape[1];
    int64_t outputs = t.y->shape[1], pixels = t.y->shape[2] * t.y->shape[3];
    int64_t channels = t.w->shape[1], taps = t.w->shape[2] * t.w->shape[3];
    int64_t group = filter / (outputs / window->groups);
    real *x = (real *)dnn_tensor_data(t.x) + image * height * width * inputs + group * channels;
    real *w = (real *)dnn_tensor_data(t.w) + filter * taps * channels;
    real *y = (real *)dnn_tensor_data(t.y) + image * pixels * outputs + filter;
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        int64_t top = pixel / t.y->shape[3] * window->stride[0] - window->pad_before[0];
        int64_t left = pixel % t.y->shape[3] * window->stride[1] - window->pad_before[1];
        for (int64_t r = 0; r < window->size[0]; r++) {
            for (int64_t s = 0; s < window->size[1]; s++) {
                int64_t row = top + r * window->dilation[0],
                        column = left + s * window->dilation[1];
                if (row < 0 || row >= height || column < 0 || column >= width) continue;
                multiply(op->kind, x + (row * width + column) * inputs,
                         w + (r * window->size[1] + s) * channels, y + pixel * outputs, channels);
            }
        }
    }
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    const dnn_tensor *result = &op->operands[2];
    const int64_t *shape = dnn_conv_operands(op).y->shape;
    bool by_filter = op->kind == DNN_CONV_FILTER;
    memset(dnn_tensor_data(result), 0, (size_t)dnn_tensor_count(result) * sizeof(real));
#pragma omp parallel for
    for (int64_t i = 0; i < shape[by_filter]; i++)
        for (int64_t j = 0; j < shape[!by_filter]; j++)
            convolve(op, by_filter ? j : i, by_filter ? i : j);
    return DNN_OK;
}

const dnn_primitive TYPED(dnn_cpu_conv) = {.run = run};
