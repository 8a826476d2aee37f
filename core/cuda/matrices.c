#include "cuda/matrices.h"

static dnn_tensor as_matrix(const dnn_tensor *dense, int64_t columns) {
    int64_t rows = dnn_tensor_count(dense) / columns;
    return (dnn_tensor){dense->storage,     dense->offset,  dense->dtype, 3,
                        {1, rows, columns}, {0, columns, 1}};
}

static dnn_tensor transposed(dnn_tensor matrix) {
    return (dnn_tensor){matrix.storage,
                        matrix.offset,
                        matrix.dtype,
                        3,
                        {1, matrix.shape[2], matrix.shape[1]},
                        {0, 1, matrix.stride[1]}};
}

bool gpu_as_product(const dnn_op *op, gpu_matrices *out) {
    const dnn_tensor *all = op->operands;
    if (op->kind == DNN_MATMUL) return *out = (gpu_matrices){all[0], all[1], all[2]}, true;
    if (!dnn_is_conv(op)) return false;
    const dnn_window *window = &op->window;
    dnn_conv_roles t = dnn_conv_operands(op);
    bool is_pointwise = true, is_whole = true;
    for (int i = 0; i < 2; i++) {
        if (window->groups > 1 || window->pad_before[i] != 0 || window->pad_after[i] != 0)
            return false;
        is_pointwise &= window->size[i] == 1 && window->stride[i] == 1;
        is_whole &= window->size[i] == t.x->shape[2 + i];
    }
    int64_t filters = t.w->shape[0], length = dnn_tensor_count(t.w) / filters;
    dnn_tensor x = as_matrix(t.x, length), w = as_matrix(t.w, length), y = as_matrix(t.y, filters);
    if (op->kind == DNN_CONV) *out = (gpu_matrices){x, transposed(w), y};
    else if (op->kind == DNN_CONV_DATA) *out = (gpu_matrices){y, w, x};
    else *out = (gpu_matrices){transposed(y), x, w};
    return is_pointwise || is_whole;
}
