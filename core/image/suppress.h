// Non-maximum suppression: of a class's boxes that overlap, only the best stays.
#pragma once

#include <stdint.h>

typedef struct {
    float threshold; // scores above it count
    float overlap;   // a box goes if a better one overlaps it by more
    float beta;      // unless 0, the overlap is the IoU less (distance / diagonal)^(2 beta)
    int64_t most;    // that stay
} dnn_suppression;

typedef struct {
    float score;
    int32_t row;
} dnn_candidate;

// Each of `count` rows has a centre's x and y, a width, a height, and scores up to `columns`. Finds
// those that stay by the scores in `column`, the best first, and returns their number. `kept` has
// room for all.
int dnn_suppress(const float *rows, int count, int columns, int column, dnn_suppression rule,
                 dnn_candidate *kept);
