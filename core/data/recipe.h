// The host's part of augmentation. It draws a sample's random choices and folds its crops, resizes
// and turns into one view, so the device resamples once and the decoder can skip what is not seen.
#pragma once

#include "data/image.h"

typedef enum {
    DNN_STRETCH,      // to `size`
    DNN_SCALE,        // the short side to a whole number in `range`
    DNN_CENTRE_CROP,  // of `size`
    DNN_RANDOM_CROP,  // of `size`
    DNN_RESIZED_CROP, // a share of the area in `range` and an aspect in `ratio`, to `size`
    DNN_PAD,          // by `size` on each side
    DNN_SHIFT,        // by up to `size` either way
    DNN_FLIP_X,       // with the probability range[0]
    DNN_FLIP_Y,
    DNN_ROTATE, // anticlockwise, by degrees in `range`
    // NVCaffe's:
    DNN_ELONGATE, // the long side to the short one times a factor in `range`
    DNN_DISTORT,  // the height by a factor in `range` and the width by one in `ratio`, to `size` or
                  // more
    DNN_CAP,      // each side to the source's at most
} dnn_move_kind;

typedef struct {
    dnn_move_kind kind;
    int height, width; // its `size`
    double range[2], ratio[2];
} dnn_move;

enum { DNN_MOST_MOVES = 32, DNN_MOST_DRAWS = 64 };

typedef struct {
    int move_count, draw_count;
    dnn_move moves[DNN_MOST_MOVES];
    double draws[DNN_MOST_DRAWS]; // for the device's steps: each is from Beta(this, this)
    bool antialias;
} dnn_recipe;

// Fills in all of a view but its offset and row, and the draws. They depend on `key` and the
// image's size alone.
dnn_status dnn_recipe_plan(const dnn_recipe *recipe, uint64_t key, int height, int width,
                           dnn_view *view, float *draws);

// Restates a view for its image at a size that is divided by `factor`.
void dnn_view_shrink(dnn_view *view, int factor);
