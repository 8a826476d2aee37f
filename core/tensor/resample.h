// One output pixel of DNN_RESAMPLE. The CPU backend includes this file and NVRTC is handed its
// text, so both compute the same. Pixel i covers [i, i + 1), and its channels lie side by side.
#pragma once

typedef struct {
    int left, top, right, bottom; // the last two are outside
} dnn_box;

// Where one output image comes from. Everything is in the coordinates of its source image.
typedef struct {
    long long offset; // of the first pixel of `box`, in elements
    long long row;    // the elements from one row to the next
    dnn_box box;      // the pixels that may be read
    float map[2][3];  // from an output's (x, y, 1) to the source's x, and to its y
    float radius[2];  // of the triangle filter, along x and y
    float shown[4];   // left, top, right, bottom: beyond them the output is the fill
} dnn_view;

// Makes a view read the same part of a whole image of that width, which starts at element 0.
static inline void dnn_view_whole(dnn_view *view, int width, int channels) {
    view->row = (long long)width * channels;
    view->offset = view->box.top * view->row + (long long)view->box.left * channels;
}

// The pixels from `first` to before `end` have a weight. There is always one.
typedef struct {
    int first, end;
    float centre, slope;
} dnn_taps;

static inline dnn_taps dnn_taps_at(float centre, float radius, int low, int high) {
    const float least = (float)low + 0.5f, most = (float)high - 0.5f;
    if (radius <= 1) centre = centre < least ? least : centre > most ? most : centre;
    dnn_taps taps = {(int)floorf(centre - radius + 0.5f), (int)ceilf(centre + radius - 0.5f),
                     centre - 0.5f, 1 / radius};
    taps.first = taps.first < low ? low : taps.first < high ? taps.first : high - 1;
    taps.end = taps.end > high ? high : taps.end > taps.first ? taps.end : taps.first + 1;
    return taps;
}

// Never quite 0, so that a sum of weights can be divided by.
static inline float dnn_tap_weight(dnn_taps taps, int pixel) {
    const float weight = 1 - fabsf((float)pixel - taps.centre) * taps.slope;
    return weight > 1e-9f ? weight : 1e-9f;
}

// Blends `count` neighbouring channels, at most three. `offset` is the first of them in the box.
static inline void dnn_blend(float *out, int count, const void *source, int holds_floats,
                             int channels, const dnn_view *view, long long offset, dnn_taps across,
                             dnn_taps down) {
    float sums[3] = {0, 0, 0}, total = 0;
    for (int y = down.first; y < down.end; y++) {
        const float row_weight = dnn_tap_weight(down, y);
        long long at =
            offset + (y - view->box.top) * view->row + (across.first - view->box.left) * channels;
        for (int x = across.first; x < across.end; x++, at += channels) {
            const float weight = row_weight * dnn_tap_weight(across, x);
            total += weight;
            for (int c = 0; c < 3 && c < count; c++)
                sums[c] += weight * (holds_floats ? ((const float *)source)[at + c]
                                                  : (float)((const unsigned char *)source)[at + c]);
        }
    }
    for (int c = 0; c < 3 && c < count; c++) out[c] = sums[c] / total;
}

static inline void dnn_resample_pixel(float *out, const void *source, int holds_floats,
                                      int channels, const dnn_view *view, int column, int row,
                                      float fill) {
    const float u = (float)column + 0.5f, v = (float)row + 0.5f;
    const float x = view->map[0][0] * u + view->map[0][1] * v + view->map[0][2];
    const float y = view->map[1][0] * u + view->map[1][1] * v + view->map[1][2];
    if (x < view->shown[0] || y < view->shown[1] || x >= view->shown[2] || y >= view->shown[3]) {
        for (int c = 0; c < channels; c++) out[c] = fill;
        return;
    }
    const dnn_taps across = dnn_taps_at(x, view->radius[0], view->box.left, view->box.right);
    const dnn_taps down = dnn_taps_at(y, view->radius[1], view->box.top, view->box.bottom);
    for (int c = 0; c < channels; c += 3)
        dnn_blend(out + c, channels - c, source, holds_floats, channels, view, view->offset + c,
                  across, down);
}
