// The reference matrix product, for f64 and for builds without oneDNN.
#include "cpu/kernels/real.h"

DNN_VECTORISED static void multiply_row(const dnn_op *op, int64_t batch, int64_t row) {
    const dnn_tensor *a = &op->operands[0], *b = &op->operands[1], *c = &op->operands[2];
    const real *left = (real *)dnn_tensor_data(a) + batch * a->stride[0] + row * a->stride[1];
    const real *right = (real *)dnn_tensor_data(b) + batch * b->stride[0];
    real *restrict out = (real *)dnn_tensor_data(c) + batch * c->stride[0] + row * c->stride[1];
    int64_t columns = c->shape[2], step = b->stride[2];
    memset(out, 0, (size_t)columns * sizeof(real));
    for (int64_t k = 0; k < a->shape[2]; k++) {
        const real factor = left[k * a->stride[2]], *line = right + k * b->stride[1];
        for (int64_t j = 0; j < columns; j++) out[j] += factor * line[j * step];
    }
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const int64_t *shape = step->op.operands[2].shape;
#pragma omp parallel for
    for (int64_t i = 0; i < shape[0] * shape[1]; i++)
        multiply_row(&step->op, i / shape[1], i % shape[1]);
    return DNN_OK;
}

const dnn_primitive TYPED(dnn_cpu_matmul) = {.run = run};
