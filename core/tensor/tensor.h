// A tensor is a strided view of storage. Shapes read NCHW. A new tensor is row-major, unless it
// has four dimensions: then its memory is NHWC.
#pragma once

#include <stdbool.h>

#include "tensor/dtype.h"
#include "tensor/storage.h"

enum { DNN_MAX_RANK = 8 };

typedef struct {
    dnn_storage *storage; // NULL for a tensor that has a shape but no memory
    int64_t offset;       // in bytes
    dnn_dtype dtype;
    int rank;
    int64_t shape[DNN_MAX_RANK];
    int64_t stride[DNN_MAX_RANK]; // in elements
} dnn_tensor;

// Gives strides and memory to a tensor whose dtype, rank and shape are set.
dnn_status dnn_tensor_allocate(dnn_tensor *tensor, dnn_device *device);

// Points a tensor that is described in full at `storage`, if it lies within it.
dnn_status dnn_tensor_attach(dnn_tensor *tensor, dnn_storage *storage);
void dnn_tensor_release(dnn_tensor *tensor);

int64_t dnn_tensor_count(const dnn_tensor *tensor);
size_t dnn_tensor_bytes(const dnn_tensor *tensor); // of its elements, packed densely

// Whether the strides are those of a new tensor.
bool dnn_tensor_is_dense(const dnn_tensor *tensor);

// Copies between dense tensors of one dtype and shape, on any two devices.
dnn_status dnn_tensor_copy(const dnn_tensor *to, const dnn_tensor *from);

// Copy a tensor on the CPU to and from row-major memory, which need not be aligned.
void dnn_tensor_export(const dnn_tensor *tensor, void *row_major);
void dnn_tensor_import(const dnn_tensor *tensor, const void *row_major);

static inline void *dnn_tensor_data(const dnn_tensor *tensor) {
    return tensor->storage ? (char *)tensor->storage->data + tensor->offset : NULL;
}
