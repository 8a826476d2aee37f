// The host's part of augmentation. It draws a sample's random choices and folds its crops, resizes
// and turns into one view, so the device resamples once and the decoder can skip what is not seen.
#pragma once

#include "image/image.h"
#include "loader/sampler.h"

typedef enum {
    DNN_STRETCH,      // to `size`
    DNN_SCALE,        // the short side to a whole number in `range`
    DNN_COVER,        // scaled until it just covers `size`
    DNN_CENTRE_CROP,  // of `size`
    DNN_RANDOM_CROP,  // of `size`
    DNN_RESIZED_CROP, // a share of the area in `range` and an aspect in `ratio`, to `size`
    DNN_PAD,          // by `size` on each side
    DNN_SHIFT,        // by up to `size` either way
    DNN_FLIP_X,       // with the probability range[0]
    DNN_FLIP_Y,
    DNN_ROTATE,    // anticlockwise, by degrees in `range`
    DNN_JITTER,    // each edge by a share of the side in `range`, in a window scaled by `ratio`
    DNN_LETTERBOX, // into the middle of `size`, keeping the aspect
    // NVCaffe's:
    DNN_ELONGATE, // the long side to the short one times a factor in `range`
    DNN_DISTORT,  // the height by a factor in `range` and the width by one in `ratio`, to `size` or
                  // more
    DNN_CAP,      // each side to the source's at most
    // SSD's:
    DNN_EXPAND,  // with the probability range[0], pads all round to a factor in `ratio`
    DNN_PROPOSE, // crops, by its `sampler`
    DNN_CHOOSE,  // one of those, if there are any
} dnn_move_kind;

typedef struct {
    dnn_move_kind kind;
    int height, width; // its `size`
    double range[2], ratio[2];
    bool rounds_to_even; // the offset of a centre crop, which otherwise rounds down
    dnn_sampler sampler;
} dnn_move;

enum { DNN_MOST_MOVES = 32, DNN_MOST_DRAWS = 64 };

typedef struct {
    int move_count, draw_count;
    dnn_move moves[DNN_MOST_MOVES];
    double draws[DNN_MOST_DRAWS]; // for the device's steps: each is from Beta(this, this)
    float fill;
    bool antialias, is_cubic;
    bool aligns_corners; // a resize keeps the centres of the corner pixels, not the outer edges
    bool repeats_edges;  // in place of the fill
} dnn_pipeline;

// Where the moves have put an image, for its boxes to follow. All is in shares of the sides.
typedef struct {
    float map[2][3]; // from the source's (x, y, 1) to the result's x, and to its y
    float shown[4];  // left, top, right, bottom of the source's part that no crop has cut away
} dnn_framing;

typedef struct {
    int32_t index;             // from 0
    uint64_t key;              // of its random choices
    int height, width;         // to stretch to after all moves, or 0
    const dnn_object *objects; // of an AnnotatedDatum
    int object_count;
} dnn_pick;

// One sample's places in a block.
typedef struct {
    dnn_view *view;
    dnn_framing *framing;
    float *draws;
    int32_t *index, *label; // the first counts from 1
} dnn_sample;

// Fills in the framing, the draws, and all of the view but its offset and row. They depend on the
// pick and the image's size alone. On return `size` has the result's height and width.
dnn_status dnn_pipeline_plan(const dnn_pipeline *pipeline, dnn_pick pick, dnn_image *size,
                             dnn_sample sample);

// Restates a view for its image at a size that is divided by `factor`.
void dnn_view_shrink(dnn_view *view, int factor);
