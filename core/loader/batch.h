// A raw batch, as the host makes it for the device: for each sample a view, its framing, its
// random draws, its index and label, and the part of its image that the view reads. All lie in one
// block, so one copy moves them.
#pragma once

#include <stdatomic.h>

#include "loader/pipeline.h"
#include "loader/upload_ring.h"
#include "records/example.h"

typedef struct {
    size_t framings, draws, indices, labels, pixels, end; // starts, in bytes; views are first
    int draw_count;
} dnn_batch_layout;

// For `size` samples that have up to `bytes` of pixels each.
dnn_batch_layout dnn_batch_lay_out(int64_t size, const dnn_pipeline *pipeline, size_t bytes);

dnn_sample dnn_batch_sample(uint8_t *block, const dnn_batch_layout *layout, int place);

// What the batches of a pass have in common.
typedef struct {
    const dnn_records *records;
    dnn_decoding decoding;
    dnn_pipeline pipeline;
    dnn_image first; // the sizes of the set's first example
    int64_t first_index;
    bool needs_one_size;  // all must have them
    char size_advice[96]; // ends the error if one does not
    bool may_shrink;      // a JPEG that is seen much smaller may be decoded smaller
    int64_t capacity;     // the pixels that one sample may send
    int size;             // the most samples in a batch
    int class_count;      // labels are below it, unless it is 0
    int64_t ignored;      // a label that is let through
    dnn_batch_layout layout;
} dnn_feeding;

typedef struct {
    dnn_host_block block;
    dnn_pick *picks;
    atomic_size_t pixel_bytes; // in use; samples lie in the order in which they were finished
} dnn_batch;

// Fills in one sample. Several threads may do so at once.
dnn_status dnn_batch_fill(dnn_batch *batch, const dnn_feeding *feeding, int place);
