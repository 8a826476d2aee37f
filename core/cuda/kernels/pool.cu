// Max and average pooling and their gradients. A thread writes V channels of one pixel, so the
// gradients gather from the windows that cover it and need no atomics. pool.c defines the types,
// the channels and the window, which turns every loop bound into a constant. Where windows are
// large and few, SHARES threads along y each take a stretch of a window's taps.
#include "cuda/kernels/coordinates.cuh"
#include "cuda/kernels/pack.cuh"

#define EACH_LANE(i) UNROLLED (int i = 0; i < V; i++)

inline bool is_inside(const gpu_plane &plane, unsigned y, unsigned x) {
    return y < plane.down.value && x < plane.across.value;
}

// A thread's place among the images that it writes.
struct Pixel {
    static constexpr unsigned VECTORS = C / V;
    Offset image;
    int row, column, channel;

    Pixel(const gpu_plane &plane, Offset item) : channel(item % VECTORS * V) {
        const Coordinates own(plane, item / VECTORS);
        image = own.image, row = own.y, column = own.x;
    }

    // The same image and channels at another pixel, of other images.
    Offset at(const gpu_plane &other, int y, int x) const {
        return ((image * other.down.value + y) * other.across.value + x) * C + channel;
    }
};

inline int extent(int start, int size, int limit, int pad_after) {
    return COUNT_PAD ? min(start + size, limit + pad_after) - start
                     : min(start + size, limit) - max(start, 0);
}

inline float divisor(const gpu_plane &input, int top, int left) {
    return extent(top, SIZE_Y, input.down.value, AFTER_Y) *
           extent(left, SIZE_X, input.across.value, AFTER_X);
}

// Calls visit(place in the window, offset in x) for the thread's taps within the image.
template <class Visit> void each_tap(const Pixel &self, const gpu_plane &input, Visit visit) {
    const int top = self.row * STRIDE_Y - BEFORE_Y, left = self.column * STRIDE_X - BEFORE_X;
    constexpr int TAPS = SIZE_Y * SIZE_X, EACH = (TAPS + SHARES - 1) / SHARES;
    _Pragma("unroll 9") for (int i = 0; i < EACH; i++) {
        const int tap = SHARES > 1 ? threadIdx.y * EACH + i : i;
        const int y = top + tap / SIZE_X, x = left + tap % SIZE_X;
        if (tap < TAPS && is_inside(input, y, x)) visit(tap, self.at(input, y, x));
    }
}

// Calls join(what later taps gave) until one thread has the whole window's, and tells that thread.
template <class Part, class Join> bool join_shares(const Part &own, Join join) {
    if constexpr (SHARES > 1) {
        __shared__ Part parts[SHARES][ITEMS];
        for (int gap = 1; gap < SHARES; gap *= 2) {
            if (threadIdx.y % (2 * gap) == gap) parts[threadIdx.y][threadIdx.x] = own;
            __syncthreads();
            if (threadIdx.y % (2 * gap) == 0) join(parts[threadIdx.y + gap][threadIdx.x]);
        }
    }
    return SHARES == 1 || threadIdx.y == 0;
}

// Calls visit(place in the window, offset in y, divisor) for the windows that cover a pixel.
template <class Visit>
void each_window(const Pixel &self, const gpu_plane &input, const gpu_plane &output, Visit visit) {
    constexpr int DOWN = (SIZE_Y + STRIDE_Y - 1) / STRIDE_Y,
                  ACROSS = (SIZE_X + STRIDE_X - 1) / STRIDE_X;
    const int row = self.row + BEFORE_Y, column = self.column + BEFORE_X;
    _Pragma("unroll 9") for (int i = 0; i < DOWN * ACROSS; i++) {
        const int y = row / STRIDE_Y - i / ACROSS, x = column / STRIDE_X - i % ACROSS;
        const int tap_y = row - y * STRIDE_Y, tap_x = column - x * STRIDE_X;
        if (is_inside(output, y, x) && tap_y < SIZE_Y && tap_x < SIZE_X)
            visit(tap_y * SIZE_X + tap_x, self.at(output, y, x),
                  divisor(input, self.row - tap_y, self.column - tap_x));
    }
}

inline Pack<f32, V> per_channel(const void *vector, int channel) {
    return HAS_VECTORS ? Pack<f32, V>::load((const f32 *)vector + channel) : Pack<f32, V>();
}

struct Maxima {
    float values[V];
    int places[V];

    // The first of equal maxima wins, and so does NaN.
    void offer(int i, float value, int place) {
        if (value > values[i] || value != value) values[i] = value, places[i] = place;
    }
};

inline void max_pool(void *const *data, const gpu_plane &input, const gpu_plane &output,
                     Offset item) {
    const Pixel self(output, item);
    const int first =
        max(BEFORE_Y - self.row * STRIDE_Y, 0) * SIZE_X + max(BEFORE_X - self.column * STRIDE_X, 0);
    Maxima best;
    EACH_LANE (i) best.values[i] = -__uint_as_float(0x7f800000), best.places[i] = first;
    const auto signs = per_channel(data[1], self.channel);
    each_tap(self, input, [&](int tap, Offset offset) {
        const auto x = Pack<T, V>::load((const T *)data[0] + offset);
        EACH_LANE (i) best.offer(i, HAS_VECTORS ? x[i] * signs[i] : x[i], tap);
    });
    const bool is_whole = join_shares(best, [&](const Maxima &later) {
        EACH_LANE (i) best.offer(i, later.values[i], later.places[i]);
    });
    if (!is_whole) return;
    Pack<T, V>::of(best.values).store((T *)data[2] + item * V);
    Pack<Index, V>::of(best.places).store((Index *)data[3] + item * V);
}

inline void max_pool_grad(void *const *data, const gpu_plane &input, const gpu_plane &output,
                          Offset item) {
    const Pixel self(input, item);
    const auto x = HAS_VECTORS ? Pack<T, V>::load((const T *)data[2] + item * V) : Pack<T, V>();
    float sums[V] = {};
    each_window(self, input, output, [&](int tap, Offset offset, float) {
        const auto dy = Pack<T, V>::load((const T *)data[0] + offset);
        const auto places = Pack<Index, V>::load((const Index *)data[1] + offset);
        EACH_LANE (i)
            if (places[i] == tap) sums[i] += dy[i];
    });
    const auto slope = per_channel(data[3], self.channel),
               offset = per_channel(data[4], self.channel);
    if (HAS_VECTORS)
        EACH_LANE (i) sums[i] -= x[i] * slope[i] + offset[i];
    Pack<T, V>::of(sums).store((T *)data[5] + item * V);
}

inline void avg_pool(void *const *data, const gpu_plane &input, const gpu_plane &output,
                     Offset item) {
    const Pixel self(output, item);
    struct Sums {
        float of[V];
    } sums = {};
    each_tap(self, input, [&](int, Offset offset) {
        const auto x = Pack<T, V>::load((const T *)data[0] + offset);
        EACH_LANE (i) sums.of[i] += x[i];
    });
    const bool is_whole = join_shares(sums, [&](const Sums &later) {
        EACH_LANE (i) sums.of[i] += later.of[i];
    });
    if (!is_whole) return;
    const float share =
        1 / divisor(input, self.row * STRIDE_Y - BEFORE_Y, self.column * STRIDE_X - BEFORE_X);
    EACH_LANE (i) sums.of[i] *= share;
    Pack<T, V>::of(sums.of).store((T *)data[1] + item * V);
}

inline void avg_pool_grad(void *const *data, const gpu_plane &input, const gpu_plane &output,
                          Offset item) {
    float sums[V] = {};
    each_window(Pixel(input, item), input, output, [&](int, Offset offset, float divisor) {
        const auto dy = Pack<T, V>::load((const T *)data[0] + offset);
        const float share = 1 / divisor;
        EACH_LANE (i) sums[i] += dy[i] * share;
    });
    Pack<T, V>::of(sums).store((T *)data[1] + item * V);
}

KERNEL pool(const gpu_pool_arguments arguments) {
    // Threads that share windows all have to reach the barriers, so spare ones repeat the last
    // item.
    const i64 last = arguments.operands.items - 1;
    if (SHARES > 1)
        POOL(arguments.operands.data, arguments.x, arguments.y, min(thread_item(), last));
    else if (thread_item() <= last)
        POOL(arguments.operands.data, arguments.x, arguments.y, thread_item());
}
