// Cuts, scales and turns images. A thread makes one pixel; its neighbours read nearly the same
// bytes, so the cache serves most taps. resample.c defines the sizes.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"
#include "tensor/resample.h"

KERNEL resample(const gpu_arguments arguments) {
    const i64 item = thread_item(), image = item / (H * W);
    if (item >= arguments.items) return;
    const int pixel = item - image * (H * W);
    dnn_view view = ((const dnn_view *)arguments.data[1])[image];
    if (SHARED_WIDTH) dnn_view_whole(&view, SHARED_WIDTH, C);
    dnn_resample_pixel((float *)arguments.data[2] + item * C, arguments.data[0], HOLDS_FLOATS, C,
                       &view, pixel % W, pixel / W, FILL);
}
