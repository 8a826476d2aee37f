#include "cuda/tensor_map.h"

#include <stdlib.h>

enum { RANK = 4, CHANNELS = 64, ELEMENT_BYTES = 2 };

typedef struct {
    cuuint64_t size[RANK], bytes[RANK - 1];
} layout;

static layout layout_of(const gpu_extent *extent) {
    layout self;
    for (int i = 0; i < RANK; i++) self.size[i] = (cuuint64_t)extent->size[i];
    for (int i = 0; i < RANK - 1; i++) self.bytes[i] = (cuuint64_t)extent->pitch[i] * ELEMENT_BYTES;
    return self;
}

// Drivers up to CUDA 13.1 set a bit for small tensors with which a copy can touch memory past their
// end. NVIDIA's own CUTLASS clears it under the same condition.
static dnn_status hand_over(const CUtensorMap *map, const layout *self, gpu_tensor_map *out) {
    int version = 0;
    CU(cuDriverGetVersion(&version));
    memcpy(out, map, sizeof *out);
    cuuint64_t bytes = self->size[0] * ELEMENT_BYTES;
    for (int i = 1; i < RANK; i++) bytes += (self->size[i] - 1) * self->bytes[i - 1];
    if (version <= 13010 && bytes < 128 << 10) out->opaque[1] &= ~(1ULL << 21);
    return DNN_OK;
}

dnn_status gpu_map_boxes(const void *data, const gpu_extent *extent, const int box[3],
                         gpu_tensor_map *out) {
    const layout self = layout_of(extent);
    const cuuint32_t sizes[] = {CHANNELS, (cuuint32_t)box[0], (cuuint32_t)box[1],
                                (cuuint32_t)box[2]};
    const cuuint32_t steps[] = {1, 1, 1, 1};
    CUtensorMap map;
    CU(cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RANK, (void *)data, self.size,
                              self.bytes, sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return hand_over(&map, &self, out);
}

// The last place, counted from the image's last pixel.
static int64_t last_place(const gpu_extent *images, const gpu_places *places, int axis) {
    int64_t reach = (int64_t)(places->count[axis] - 1) * places->stride[axis];
    return places->first[axis] + reach - (images->size[2 - axis] - 1);
}

bool gpu_can_visit(const gpu_extent *images, const gpu_places *places) {
    bool fits = true;
    for (int axis = 0; axis < 2; axis++)
        fits &= abs(places->first[axis]) < 128 && llabs(last_place(images, places, axis)) < 128 &&
                places->stride[axis] <= 8;
    return fits;
}

dnn_status gpu_map_pixels(const void *data, const gpu_extent *images, const gpu_places *places,
                          int pixels, gpu_tensor_map *out) {
    const layout self = layout_of(images);
    const int lower[] = {places->first[1], places->first[0]};
    const int upper[] = {(int)last_place(images, places, 1), (int)last_place(images, places, 0)};
    const cuuint32_t steps[] = {1, (cuuint32_t)places->stride[1], (cuuint32_t)places->stride[0], 1};
    CUtensorMap map;
    CU(cuTensorMapEncodeIm2col(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RANK, (void *)data, self.size,
                               self.bytes, lower, upper, CHANNELS, (cuuint32_t)pixels, steps,
                               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                               CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return hand_over(&map, &self, out);
}
