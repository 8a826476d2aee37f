// Decodes many image files into one tensor, on all cores.
#pragma once

#include "base/status.h"
#include "tensor/tensor.h"

// Fills a dense u8 tensor [N, 1 or 3, H, W] on the CPU from N files. If `sized_like` names the file
// that gave H and W, an image of another size is an error; if it is NULL, such an image is resized.
// Of several faults, the earliest file's is reported.
dnn_status dnn_stack_images(const dnn_tensor *stack, const char *const *paths,
                            const char *sized_like);
