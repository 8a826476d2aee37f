// Writes tensors to a file, whole or not at all, and sealed with a checksum.
#pragma once

#include "tensor/tensor.h"

enum { DNN_SEAL_DIGITS = 8 };

// The file is the header and then each tensor's elements, row-major. The CRC-32 of all that
// follows the header's seal goes there, in hexadecimal.
typedef struct {
    const char *path, *draft; // it is written as `draft`, and renamed when it is on the disk
    const char *header;
    size_t header_bytes, seal_at;
    const dnn_tensor **tensors; // on the CPU
    size_t count;
} dnn_tensor_file;

// Returns 0 or errno.
int dnn_tensor_file_write(const dnn_tensor_file *file);
