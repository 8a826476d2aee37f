// The arithmetic type of the kernels in this folder, which are compiled with and without DNN_WIDE.
#pragma once

#include <tgmath.h>

#include "base/numbers.h"
#include "cpu/cpu.h"

#ifdef DNN_WIDE
typedef double real;
#define DNN_REAL DNN_F64
#define TYPED(name) name##_f64
#else
typedef float real;
#define DNN_REAL DNN_F32
#define TYPED(name) name##_f32
#endif

// glibc has vector forms of these, but declares them only under -ffast-math.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define DNN_HAS_VECTOR_FORM __attribute__((simd("notinbranch")))
DNN_HAS_VECTOR_FORM float(expf)(float);
DNN_HAS_VECTOR_FORM float(logf)(float);
DNN_HAS_VECTOR_FORM float(sinf)(float);
DNN_HAS_VECTOR_FORM float(cosf)(float);
DNN_HAS_VECTOR_FORM float(powf)(float, float);
#if __GLIBC_PREREQ(2, 35)
DNN_HAS_VECTOR_FORM float(tanhf)(float);
DNN_HAS_VECTOR_FORM float(erff)(float);
#endif
#endif
