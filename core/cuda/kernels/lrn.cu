// Local response normalisation across channels; core/cpu/kernels/lrn.c has the formulas. A thread
// writes V channels of one pixel, and recomputes the scales of the neighbours that it needs.
// lrn.c defines T, V, the channels C, the window's SIZE and BACKWARD.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

constexpr int BEFORE = SIZE / 2, AFTER = (SIZE - 1) / 2;

// A thread's channels with LEFT more before and RIGHT more after them, which are 0 past the ends.
template <int LEFT, int RIGHT> struct Span {
    float values[LEFT + V + RIGHT];

    Span(const T *own, int channel) {
        const auto pack = Pack<T, V>::load(own);
        UNROLLED (int i = -LEFT; i < V + RIGHT; i++) {
            if (i >= 0 && i < V) values[LEFT + i] = pack[i];
            else values[LEFT + i] = channel + i >= 0 && channel + i < C ? read_one(own + i) : 0;
        }
    }

    float operator[](int i) const { return values[LEFT + i]; }

    float scale(const gpu_lrn_arguments &arguments, int i) const {
        float sum = 0;
        UNROLLED (int j = i - BEFORE; j <= i + AFTER; j++) sum += (*this)[j] * (*this)[j];
        return arguments.k + arguments.share * sum;
    }
};

inline float power(float base, float exponent) { return exp2f(exponent * __log2f(base)); }

KERNEL lrn(const gpu_lrn_arguments arguments) {
    const i64 first = thread_item() * V;
    if (thread_item() >= arguments.operands.items) return;
    const int channel = (unsigned long long)first % C;
    void *const *data = arguments.operands.data;
    float out[V] = {};
    if constexpr (BACKWARD) {
        const Span<SIZE - 1, SIZE - 1> x((const T *)data[0] + first, channel);
        const Span<AFTER, BEFORE> dy((const T *)data[1] + first, channel);
        UNROLLED (int j = -AFTER; j < V + BEFORE; j++) {
            const float scale = x.scale(arguments, j),
                        direct = dy[j] * power(scale, -arguments.beta);
            const float term = 2 * arguments.share * arguments.beta * direct * x[j] / scale;
            UNROLLED (int i = 0; i < V; i++) {
                if (i == j) out[i] += direct;
                if (i >= j - BEFORE && i <= j + AFTER) out[i] -= x[i] * term;
            }
        }
    } else {
        const Span<BEFORE, AFTER> x((const T *)data[0] + first, channel);
        UNROLLED (int i = 0; i < V; i++)
            out[i] = x[i] * power(x.scale(arguments, i), -arguments.beta);
    }
    Pack<T, V>::of(out).store((T *)data[BACKWARD ? 2 : 1] + first);
}
