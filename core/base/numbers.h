// Integer helpers.
#pragma once

#include <stdint.h>

#define DNN_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t dnn_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t dnn_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t dnn_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t dnn_round_up(int64_t a, int64_t b) { return dnn_ceil_div(a, b) * b; }

static inline int64_t dnn_clamp(int64_t value, int64_t low, int64_t high) {
    return dnn_max(low, dnn_min(value, high));
}

// The largest power of two that is at most `value`, which must be positive.
static inline int64_t dnn_floor_power(int64_t value) {
    return (int64_t)1 << (63 - __builtin_clzll((uint64_t)value));
}

// The smallest power of two that is at least `value`, which must be positive.
static inline int64_t dnn_ceil_power(int64_t value) { return dnn_floor_power(2 * value - 1); }
