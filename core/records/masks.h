// Masks: image files whose pixels name classes. What a value means can only be told from a whole
// set, so each file is first kept as runs of its own values, and gets its labels afterwards.
#pragma once

#include "records/bulk.h"

enum { DNN_MOST_MASK_VALUES = 256, DNN_TRANSPARENT = -1, DNN_NO_LEVEL = -1 };

typedef struct {
    int32_t colour; // 0xRRGGBB, or DNN_TRANSPARENT
    int32_t level;  // its place in a palette, or else its grey, or DNN_NO_LEVEL
    int32_t count;  // of pixels
} dnn_mask_value;

// A run is its length times 256, plus the place of its value. No run goes past the end of a row.
typedef struct {
    int32_t height, width, has_palette, value_count;
    dnn_mask_value values[DNN_MOST_MASK_VALUES];
    uint32_t runs[];
} dnn_mask;

// Gives each record's dnn_mask, which the caller frees.
dnn_status dnn_bulk_read_masks(const dnn_bulk *bulk, dnn_packed *masks);

// Fills a grey image with a mask's labels, of which there is one for each value. Each pixel takes
// the nearest of the mask's.
dnn_status dnn_mask_paint(const dnn_mask *mask, size_t bytes, const uint8_t *labels,
                          const dnn_image *image);
