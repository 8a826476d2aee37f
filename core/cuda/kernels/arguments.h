// The kernels' arguments, as both C and CUDA see them.
#pragma once

#include "optim/rule.h"

// For kernels with a thread for each of `items`: the op's operands, in order.
typedef struct {
    void *data[6];
    long long items;
} gpu_arguments;

// A number below 2^31 is divided by `value` with one product and a shift.
typedef struct {
    unsigned value, multiplier, shift;
} gpu_divisor;

// The height and the width of images.
typedef struct {
    gpu_divisor down, across;
} gpu_plane;

typedef struct {
    gpu_arguments operands;
    gpu_plane x, y;
} gpu_pool_arguments;

typedef struct {
    gpu_arguments operands;
    gpu_plane threads; // of one image
    int height;
} gpu_resample_arguments;

typedef struct {
    gpu_arguments operands;
    float k, share, beta; // share is alpha / size
} gpu_lrn_arguments;

typedef struct {
    gpu_arguments operands;
    long long places, picks, terms; // x is [outer, places, inner] and y [outer, picks, inner]
    const int *order; // for a scatter: the picks in order of their places, or NULL if all differ
    float *bundles;   // its sums of GPU_BUNDLE neighbours in that order, or NULL if picks are few
} gpu_gather_arguments;

enum { GPU_BUNDLE = 32 };

enum {
    GPU_RADIX = 256,          // the values of a byte
    GPU_RADIX_EACH = 8,       // a thread's entries of a radix sort's tile
    GPU_SELECTED_SPAN = 4096, // the entries from which a block selects
};

// The high bytes of the rank at which the wanted entries of a row end, as a block has found them.
typedef struct {
    unsigned long long rank;
    int missing;      // of the entries that have those bytes, how many are wanted
    int below, equal; // in the row's earlier parts
} gpu_cutoff;

// The first `kept` places of each row are wanted. Blocks share a long row out in `parts`, which in
// a radix sort have `span` entries each.
typedef struct {
    const void *keys;
    void *from, *to;
    int *places, *counts, *last_counts;
    gpu_cutoff *cutoffs;
    long long rows, length, parts, span, kept;
    long long next_length; // of the rows that a selection leaves
    int pass;              // of a radix sort, or of the search for its cutoff
} gpu_sort_arguments;

enum { GPU_SCAN_WARPS = 8, GPU_SCAN_EACH = 8 };

typedef struct {
    const void *x;
    void *y, *totals;
    long long rows, length, inner, segment, segments;
    int is_reversed;
} gpu_scan_arguments;

// A block of a grouped convolution takes a slab of channels. In shared memory a pixel's slab is
// followed by 16 spare bytes, so that eight pixels fall into different banks.
enum {
    GPU_SLAB = 64,
    GPU_SLAB_PITCH = 2 * GPU_SLAB + 16,
    GPU_SLAB_THREADS = 128,
    GPU_SLAB_BLOCKS = 3
};

typedef struct {
    void *qkv, *y, *dy, *d_qkv, *d_scores;
    float *statistics, *summaries;
    const float *bias;
    long long bias_strides[4];
    unsigned bias_period;
    float scale;
} gpu_attention_arguments;

enum { GPU_ATTACHED_OPERANDS = 32, GPU_ATTACHED_CONSTANTS = 48, GPU_SHARE_ROWS = 16 };

typedef struct {
    void *data[GPU_ATTACHED_OPERANDS];
    long long stride[GPU_ATTACHED_OPERANDS]; // between an image's pixels, or else between channels
    float constants[GPU_ATTACHED_CONSTANTS];
} gpu_attached_arguments;

typedef struct {
    void *x, *w, *y; // or their gradients
    float *partials;
    long long tasks, shares; // the tasks of each slab are shared out among that many blocks
    gpu_attached_arguments prologue, epilogue;
} gpu_conv_arguments;

enum {
    GPU_TILE_ROWS = 128, // of a product's result
    GPU_AMPERE_THREADS = 256,
    GPU_AMPERE_BLOCKS = 2,       // on one processor
    GPU_HOPPER_THREADS = 512,    // hopper.cu adds a warpgroup for a prologue
    GPU_HOPPER_PATCH_ROWS = 104, // that 10 x 10 pixels take, so that the next start aligned
    GPU_HOPPER_STAGES = 18,      // in a ring, at most
    GPU_HOPPER_BATCH = 4,        // the rows that a thread of the epilogue takes together
    GPU_HOPPER_BARRIER_BYTES = 1024,
    GPU_HOPPER_SUM_BYTES = 4096,
    GPU_FILTER_SHARE_ROWS = 8,
};

// What the driver has encoded of a tensor, for the copy engine.
typedef struct __attribute__((aligned(64))) {
    unsigned long long opaque[16];
} gpu_tensor_map;

// The result's rows, and for images their size and the window. Each pair is height, then width.
typedef struct {
    int rows, height, width, taps_across, stride[2], dilation[2], corner[2];
    gpu_plane places; // an image's pixels, or its places in a Line, or its patches
} gpu_tile_arguments;

// A matrix as it lies in memory.
typedef struct {
    const void *data;
    int rows, length;
    long long pitch;
} gpu_matrix;

// Each sum of the result has taps * depth terms.
typedef struct {
    union { // The input and the filters come first, and then an added product's.
        gpu_tensor_map maps[2][2];
        gpu_matrix matrices[2][2];
    };
    const float *factor; // NULL, or what multiplies the first product before that is added
    void *result;
    float *partials;
    gpu_tile_arguments tile;
    int columns, depth, slabs, added_slabs, taps;
    int tiles, across, parts, is_reversed; // `across` blocks share a tile, and `parts` a column
    int channels, images, image_rows;      // as the epilogue sees the result
    int input_stages, filter_stages, keeps_filters;
    int input_at, filters_at, coefficients_at; // in shared memory
    gpu_attached_arguments prologue, epilogue;
} gpu_product_arguments;

typedef struct {
    gpu_tensor_map x, dy;
    void *result;
    float *partials;
    gpu_tile_arguments tile;
    int inputs, outputs, stages;
    int tiles, across, parts,
        is_reversed; // `across` blocks share the inputs, and `parts` the tiles
    gpu_attached_arguments prologue;
} gpu_filter_arguments;

// A launch's arguments must fit in 4 kB, so parameters go in batches. A block takes one chunk.
enum { GPU_UPDATE_BATCH = 43, GPU_UPDATE_CHUNK = 1024 };
enum { GPU_F32, GPU_F16, GPU_BF16 };

typedef struct {
    float *weight, *state[DNN_MAX_STATE];
    void *gradient, *copy;
    int *steps;
    long long count;
    float lr_mult, decay_mult;
    int first_chunk; // among those of all batches
    short gradient_type, copy_type;
} gpu_slot;

typedef struct {
    float gradient, weight;
} gpu_squares;

typedef struct {
    dnn_rule rule;
    int needs_squares;
    dnn_control *control;
    const float *options[DNN_MAX_OPTIONS];
    float constants[DNN_MAX_CONSTANTS];
    gpu_squares *by_chunk, *by_slot; // the first for all batches, the second for this one
    int chunks, slot_count;
    gpu_slot slots[GPU_UPDATE_BATCH];
} gpu_update_arguments;
