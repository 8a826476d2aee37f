// Max and average pooling and their gradients. A thread writes V channels of one pixel, so the
// gradients gather from the windows that cover it and need no atomics. pool.c defines the types,
// the window and the sizes, which turns every loop bound and division into a constant.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

#define EACH_LANE(i) UNROLLED (int i = 0; i < V; i++)

// A thread's place among images of the given size.
template <int HEIGHT, int WIDTH> struct Pixel {
    static constexpr unsigned VECTORS = C / V, EACH = HEIGHT * WIDTH * VECTORS;
    i64 image;
    int row, column, channel;

    explicit Pixel(i64 item) : image((unsigned long long)item / EACH) {
        unsigned rest = item - image * EACH;
        channel = rest % VECTORS * V, column = rest / VECTORS % WIDTH, row = rest / VECTORS / WIDTH;
    }

    // The same image and channels at another pixel, of images with another size.
    template <int H, int W> i64 at(int y, int x) const {
        return image * H * W * C + ((y * W + x) * C + channel);
    }
};

inline int extent(int start, int size, int limit, int pad_after) {
    return COUNT_PAD ? min(start + size, limit + pad_after) - start
                     : min(start + size, limit) - max(start, 0);
}

inline float divisor(int top, int left) {
    return extent(top, SIZE_Y, IN_H, AFTER_Y) * extent(left, SIZE_X, IN_W, AFTER_X);
}

// Calls visit(place in the window, offset in x) for the taps within the image.
template <class Visit> void each_tap(const Pixel<OUT_H, OUT_W> &self, Visit visit) {
    const int top = self.row * STRIDE_Y - BEFORE_Y, left = self.column * STRIDE_X - BEFORE_X;
    _Pragma("unroll 9") for (int tap = 0; tap < SIZE_Y * SIZE_X; tap++) {
        const int y = top + tap / SIZE_X, x = left + tap % SIZE_X;
        if (y >= 0 && y < IN_H && x >= 0 && x < IN_W) visit(tap, self.at<IN_H, IN_W>(y, x));
    }
}

// Calls visit(place in the window, offset in y, divisor) for the windows that cover a pixel.
template <class Visit> void each_window(const Pixel<IN_H, IN_W> &self, Visit visit) {
    constexpr int DOWN = (SIZE_Y + STRIDE_Y - 1) / STRIDE_Y,
                  ACROSS = (SIZE_X + STRIDE_X - 1) / STRIDE_X;
    const int row = self.row + BEFORE_Y, column = self.column + BEFORE_X;
    _Pragma("unroll 9") for (int i = 0; i < DOWN * ACROSS; i++) {
        const int y = row / STRIDE_Y - i / ACROSS, x = column / STRIDE_X - i % ACROSS;
        const int tap_y = row - y * STRIDE_Y, tap_x = column - x * STRIDE_X;
        if (y >= 0 && y < OUT_H && x >= 0 && x < OUT_W && tap_y < SIZE_Y && tap_x < SIZE_X)
            visit(tap_y * SIZE_X + tap_x, self.at<OUT_H, OUT_W>(y, x),
                  divisor(self.row - tap_y, self.column - tap_x));
    }
}

inline Pack<f32, V> per_channel(const void *vector, int channel) {
    return HAS_VECTORS ? Pack<f32, V>::load((const f32 *)vector + channel) : Pack<f32, V>();
}

// The first of equal maxima wins, and so does NaN.
inline void max_pool(void *const *data, i64 item) {
    const Pixel<OUT_H, OUT_W> self(item);
    const int first =
        max(BEFORE_Y - self.row * STRIDE_Y, 0) * SIZE_X + max(BEFORE_X - self.column * STRIDE_X, 0);
    float best[V];
    int places[V];
    EACH_LANE (i) best[i] = -__uint_as_float(0x7f800000), places[i] = first;
    const auto signs = per_channel(data[1], self.channel);
    each_tap(self, [&](int tap, i64 offset) {
        const auto x = Pack<T, V>::load((const T *)data[0] + offset);
        EACH_LANE (i) {
            const float value = HAS_VECTORS ? x[i] * signs[i] : x[i];
            if (value > best[i] || value != value) best[i] = value, places[i] = tap;
        }
    });
    Pack<T, V>::of(best).store((T *)data[2] + item * V);
    Pack<Index, V>::of(places).store((Index *)data[3] + item * V);
}

inline void max_pool_grad(void *const *data, i64 item) {
    const Pixel<IN_H, IN_W> self(item);
    const auto x = HAS_VECTORS ? Pack<T, V>::load((const T *)data[2] + item * V) : Pack<T, V>();
    float sums[V] = {};
    each_window(self, [&](int tap, i64 offset, float) {
        const auto dy = Pack<T, V>::load((const T *)data[0] + offset);
        const auto places = Pack<Index, V>::load((const Index *)data[1] + offset);
        EACH_LANE (i) sums[i] += places[i] == tap ? dy[i] : 0;
    });
    const auto slope = per_channel(data[3], self.channel),
               offset = per_channel(data[4], self.channel);
    if (HAS_VECTORS)
        EACH_LANE (i) sums[i] -= x[i] * slope[i] + offset[i];
    Pack<T, V>::of(sums).store((T *)data[5] + item * V);
}

inline void avg_pool(void *const *data, i64 item) {
    const Pixel<OUT_H, OUT_W> self(item);
    float sums[V] = {};
    each_tap(self, [&](int, i64 offset) {
        const auto x = Pack<T, V>::load((const T *)data[0] + offset);
        EACH_LANE (i) sums[i] += x[i];
    });
    const float share =
        1 / divisor(self.row * STRIDE_Y - BEFORE_Y, self.column * STRIDE_X - BEFORE_X);
    EACH_LANE (i) sums[i] *= share;
    Pack<T, V>::of(sums).store((T *)data[1] + item * V);
}

inline void avg_pool_grad(void *const *data, i64 item) {
    float sums[V] = {};
    each_window(Pixel<IN_H, IN_W>(item), [&](int, i64 offset, float divisor) {
        const auto dy = Pack<T, V>::load((const T *)data[0] + offset);
        const float share = 1 / divisor;
        EACH_LANE (i) sums[i] += dy[i] * share;
    });
    Pack<T, V>::of(sums).store((T *)data[1] + item * V);
}

KERNEL pool(const gpu_arguments arguments) {
    if (thread_item() < arguments.items) POOL(arguments.data, thread_item());
}
