#include "image/suppress.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

static int best_first(const void *left, const void *right) {
    const dnn_candidate *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score ? 1 : -1) : a->row - b->row;
}

static bool overlaps(const float *a, const float *b, dnn_suppression rule) {
    float shared = 1, distance = 0, diagonal = 0;
    for (int axis = 0; axis < 2; axis++) {
        float apart = fabsf(a[axis] - b[axis]), first = a[2 + axis], second = b[2 + axis];
        float common = (first + second) / 2 - apart;
        if (common <= 0) return false;
        common = fminf(common, fminf(first, second));
        shared *= common;
        distance += apart * apart;
        diagonal += (first + second - common) * (first + second - common);
    }
    float iou = shared / (a[2] * a[3] + b[2] * b[3] - shared);
    return iou - (rule.beta > 0 ? powf(distance / diagonal, rule.beta) : 0) > rule.overlap;
}

int dnn_suppress(const float *rows, int count, int columns, int column, dnn_suppression rule,
                 dnn_candidate *kept) {
    int found = 0, staying = 0;
    for (int row = 0; row < count; row++) {
        const float *box = rows + (int64_t)row * columns;
        if (box[column] > rule.threshold && isfinite(box[0] + box[1] + box[2] + box[3]))
            kept[found++] = (dnn_candidate){box[column], row};
    }
    qsort(kept, (size_t)found, sizeof *kept, best_first);
    for (int i = 0; i < found && staying < rule.most; i++) {
        const float *box = rows + (int64_t)kept[i].row * columns;
        bool stays = true;
        for (int j = 0; j < staying && stays; j++)
            stays = !overlaps(rows + (int64_t)kept[j].row * columns, box, rule);
        if (stays) kept[staying++] = kept[i];
    }
    return staying;
}
