// Max and average pooling and their gradients. Channels are innermost, so every loop over them
// is a vector loop. A tie goes to the window's first element, and NaN wins.
#include "cpu/kernels/real.h"

enum { CHUNK = 256 }; // channels handled at a time

// The part of one window that lies within the image, for one chunk of channels.
typedef struct {
    int64_t origin[2], first[2], end[2];
    int64_t width, channels, count;
    int taps_across;
    real divisor;
} area;

#define EACH_TAP(a) \
    for (int64_t row = (a)->first[0]; row < (a)->end[0]; row++) \
        for (int64_t column = (a)->first[1]; column < (a)->end[1]; column++)
#define TAP_PLACE(a) ((int)((row - (a)->origin[0]) * (a)->taps_across + column - (a)->origin[1]))
#define TAP_OFFSET(a) ((row * (a)->width + column) * (a)->channels)

static inline area find_area(const dnn_window *window, const dnn_tensor *x, const int64_t at[2]) {
    area a = {.width = x->shape[3], .channels = x->shape[1], .taps_across = window->size[1]};
    a.divisor = 1;
    for (int i = 0; i < 2; i++) {
        int64_t size = x->shape[2 + i], start = at[i] * window->stride[i] - window->pad_before[i];
        int64_t padded_end = dnn_min(start + window->size[i], size + window->pad_after[i]);
        a.origin[i] = start;
        a.first[i] = dnn_max(start, 0);
        a.end[i] = dnn_min(padded_end, size);
        a.divisor *= (real)(window->count_pad ? padded_end - start : a.end[i] - a.first[i]);
    }
    return a;
}

static inline void take_max(const area *a, const real *x, const real *signs, real *restrict y,
                            int *restrict places) {
    int64_t first = (a->first[0] - a->origin[0]) * a->taps_across + a->first[1] - a->origin[1];
    for (int64_t c = 0; c < a->count; c++) {
        y[c] = -INFINITY;
        places[c] = (int)first;
    }
    EACH_TAP (a) {
        const real *in = x + TAP_OFFSET(a);
        for (int64_t c = 0; c < a->count; c++) {
            real value = signs ? in[c] * signs[c] : in[c];
            bool wins = (value > y[c]) | (value != value);
            places[c] = wins ? TAP_PLACE(a) : places[c];
            y[c] = wins ? value : y[c];
        }
    }
}

static inline void spread_max(const area *a, real *restrict dx, const real *dy, const int *places) {
    EACH_TAP (a) {
        real *out = dx + TAP_OFFSET(a);
        for (int64_t c = 0; c < a->count; c++) {
            real gradient = dy[c];
            out[c] += places[c] == TAP_PLACE(a) ? gradient : 0;
        }
    }
}

static inline void take_average(const area *a, const real *x, real *restrict y) {
    for (int64_t c = 0; c < a->count; c++) y[c] = 0;
    EACH_TAP (a) {
        for (int64_t c = 0; c < a->count; c++) y[c] += x[TAP_OFFSET(a) + c];
    }
    for (int64_t c = 0; c < a->count; c++) y[c] /= a->divisor;
}

static inline void spread_average(const area *a, real *restrict dx, const real *dy) {
    real share = 1 / a->divisor;
    EACH_TAP (a) {
        for (int64_t c = 0; c < a->count; c++) dx[TAP_OFFSET(a) + c] += dy[c] * share;
    }
}

static inline void save_places(const dnn_tensor *to, int64_t at, const int *places, int64_t count) {
    uint8_t *bytes = dnn_tensor_data(to);
    if (to->dtype == DNN_I32) memcpy(bytes + at * 4, places, (size_t)count * 4);
    else
        for (int64_t c = 0; c < count; c++) bytes[at + c] = (uint8_t)places[c];
}

static inline void load_places(const dnn_tensor *from, int64_t at, int *places, int64_t count) {
    const uint8_t *bytes = dnn_tensor_data(from);
    if (from->dtype == DNN_I32) memcpy(places, bytes + at * 4, (size_t)count * 4);
    else
        for (int64_t c = 0; c < count; c++) places[c] = bytes[at + c];
}

// `x` is one image or its gradient, and `at` the chunk's first element among all of y.
static inline void pool_chunk(dnn_op_kind kind, const dnn_pool_roles *t, const area *a, real *x,
                              int64_t at, int64_t channel) {
    int places[CHUNK];
    real *y = (real *)dnn_tensor_data(t->y) + at;
    if (kind == DNN_MAX_POOL) {
        if (t->signs) take_max(a, x + channel, (const real *)t->signs + channel, y, places);
        else take_max(a, x + channel, NULL, y, places);
        save_places(t->places, at, places, a->count);
    } else if (kind == DNN_MAX_POOL_GRAD) {
        load_places(t->places, at, places, a->count);
        spread_max(a, x + channel, y, places);
    } else if (kind == DNN_AVG_POOL) {
        take_average(a, x + channel, y);
    } else {
        spread_average(a, x + channel, y);
    }
}

// What an image's gradient is before any window adds to it.
static inline void start_gradient(const dnn_pool_roles *t, int64_t first, int64_t size) {
    real *restrict dx = (real *)dnn_tensor_data(t->x) + first;
    if (!t->forward_x) {
        memset(dx, 0, (size_t)size * sizeof(real));
        return;
    }
    const real *x = (const real *)t->forward_x + first, *slope = t->slope, *offset = t->offset;
    for (int64_t pixel = 0, channels = t->x->shape[1]; pixel < size; pixel += channels)
        for (int64_t c = 0; c < channels; c++)
            dx[pixel + c] = -(x[pixel + c] * slope[c] + offset[c]);
}

__attribute__((flatten)) DNN_VECTORISED static void pool_image(const dnn_op *op, int64_t image) {
    const dnn_pool_roles t = dnn_pool_operands(op);
    int64_t channels = t.x->shape[1], size = channels * t.x->shape[2] * t.x->shape[3];
    real *input = (real *)dnn_tensor_data(t.x) + image * size;
    int64_t output = image * channels * t.y->shape[2] * t.y->shape[3], at[2];
    if (t.is_backward) start_gradient(&t, image * size, size);
    for (at[0] = 0; at[0] < t.y->shape[2]; at[0]++) {
        for (at[1] = 0; at[1] < t.y->shape[3]; at[1]++, output += channels) {
            area a = find_area(&op->window, t.x, at);
            for (int64_t c = 0; c < channels; c += CHUNK) {
                a.count = dnn_min(CHUNK, channels - c);
                pool_chunk(op->kind, &t, &a, input, output + c, c);
            }
        }
    }
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
#pragma omp parallel for
    for (int64_t image = 0; image < step->op.operands[0].shape[0]; image++)
        pool_image(&step->op, image);
    return DNN_OK;
}

const dnn_primitive TYPED(dnn_cpu_pool) = {.run = run};
