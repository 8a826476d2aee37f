// One instruction over a block of values, for the sweep and for the optimizer's update. The file
// that includes this defines `real` first.
#pragma once

#include "tensor/sweep.h"

// It is inlined, so that it is compiled for each instruction set that its caller is.
__attribute__((always_inline)) static inline void dnn_apply(dnn_opcode opcode, const real *as,
                                                            const real *bs, const real *cs,
                                                            real *restrict out, int64_t count) {
    switch (opcode) {
#define X(name, arity, expression) \
    case DNN_FUNCTION_##name: \
        for (int64_t i = 0; i < count; i++) { \
            __attribute__((unused)) const real a = as[i], b = bs[i], c = cs[i]; \
            out[i] = expression; \
        } \
        break;
        DNN_FUNCTIONS(X)
#undef X
    default: break;
    }
}
