// The scalar functions of a sweep, as do_NAME<real>, and the words that its statements use.
#pragma once

#include "cuda/kernels/pack.cuh"
#include "tensor/scalar.h"

enum Access { DENSE, BROADCAST, STRIDED };

#define EACH_LANE(i) UNROLLED (int i = 0; i < V; i++)

#define X(name, arity, expression) \
    template <class real> inline real do_##name(real a, real b = 0, real c = 0) { \
        return expression; \
    }
DNN_FUNCTIONS(X)
#undef X

// A sweep has time for about twenty instructions an element, which an exact division or erf would
// use up. These forms err by a few roundings.

inline float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float quick_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <> inline float do_sigmoid(float a, float, float) {
    return quick_inverse(1 + quick_exp2(-1.44269504f * a));
}

inline float bell(float a) { return quick_exp2(-0.721347520f * a * a); }

template <> inline float do_normal_pdf(float a, float, float) { return 0.398942280f * bell(a); }

// Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
template <> inline float do_normal_cdf(float a, float, float) {
    const float t = quick_inverse(1 + 0.2316419f * fabsf(a));
    const float series =
        0.127414796f +
        t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
    const float tail = series * t * bell(a);
    return a < 0 ? tail : 1 - tail;
}

template <> inline float do_round_f16(float a, float, float) { return from_f16(to_f16(a)); }

#if __CUDA_ARCH__ >= 800
template <> inline float do_round_bf16(float a, float, float) {
    return __uint_as_float(to_pair<bf16>(0, a));
}

template <> inline float do_max(float a, float b, float) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

template <> inline float do_min(float a, float b, float) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif
