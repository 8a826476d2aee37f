// The ops that are one matrix product, for the families that multiply matrices.
#pragma once

#include "tensor/op.h"

// c = a b, each [B, rows, columns].
typedef struct {
    dnn_tensor a, b, c;
} gpu_matrices;

// A convolution is a product if its filter is one pixel that visits all, or is the whole image.
bool gpu_as_product(const dnn_op *op, gpu_matrices *out);
