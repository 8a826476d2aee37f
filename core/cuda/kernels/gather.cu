// Gather, and scatter, its gradient. gather.c defines Unit, the widest piece that slices are made
// of.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

inline i64 place(const gpu_gather_arguments &arguments, i64 pick) {
    return min(max((i64)((const int *)arguments.operands.data[1])[pick], 1ll), arguments.places) -
           1;
}

// A thread copies one unit.
KERNEL gather(const gpu_gather_arguments arguments) {
    const i64 item = thread_item(), slice = item / arguments.inner, outer = slice / arguments.picks;
    if (item >= arguments.operands.items) return;
    const i64 from = outer * arguments.places + place(arguments, slice - outer * arguments.picks);
    ((Unit *)arguments.operands.data[2])[item] =
        ((const Unit *)arguments.operands.data[0])[item + (from - slice) * arguments.inner];
}

// A thread owns one f32 of every slice and adds to it in order, so the sums need no atomics.
KERNEL scatter(const gpu_gather_arguments arguments) {
    const i64 inner = arguments.inner, outer = thread_item() / inner,
              within = thread_item() % inner;
    if (thread_item() >= arguments.operands.items) return;
    const float *in =
        (const float *)arguments.operands.data[0] + outer * arguments.picks * inner + within;
    float *out = (float *)arguments.operands.data[2] + outer * arguments.places * inner + within;
    for (i64 i = 0; i < arguments.places; i++) out[i * inner] = 0;
    for (i64 i = 0; i < arguments.picks; i++) out[place(arguments, i) * inner] += in[i * inner];
}
