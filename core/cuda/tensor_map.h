// Describes tensors of 16-bit numbers to Hopper's copy engine. Every copy takes 64 channels, and
// lays them out as the panels of kernels/wgmma.cuh.
#pragma once

#include "cuda/gpu.h"

// Dimensions run from the channels outwards, and a pitch is in elements.
typedef struct {
    int64_t size[4], pitch[3];
} gpu_extent;

// A copy takes a box of that size along the other three dimensions.
dnn_status gpu_map_boxes(const void *data, const gpu_extent *extent, const int box[3],
                         gpu_tensor_map *out);

// The places of a window on each image. Each pair is height, then width.
typedef struct {
    int first[2], count[2], stride[2];
} gpu_places;

// Whether the copy engine can visit those places.
bool gpu_can_visit(const gpu_extent *images, const gpu_places *places);

// A copy takes one pixel from each of so many places in turn.
dnn_status gpu_map_pixels(const void *data, const gpu_extent *images, const gpu_places *places,
                          int pixels, gpu_tensor_map *out);
