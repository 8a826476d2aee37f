// Cuts, scales and turns images. A thread makes ROWS pixels of one column; its neighbours read
// nearly the same bytes, so the cache serves most taps. resample.c defines the constants.
#include "cuda/kernels/coordinates.cuh"
#include "cuda/kernels/pack.cuh"
#include "tensor/resample.h"

KERNEL resample(const gpu_resample_arguments arguments) {
    if (thread_item() >= arguments.operands.items) return;
    void *const *data = arguments.operands.data;
    const Coordinates at(arguments.threads, thread_item());
    const int height = arguments.height, width = arguments.threads.across.value;
    const int column = at.x, first = at.y * ROWS;
    dnn_view view = ((const dnn_view *)data[1])[at.image];
    if (SHARED_WIDTH) dnn_view_whole(&view, SHARED_WIDTH, C);
    for (int row = first; row < first + ROWS && row < height; row++)
        dnn_resample_pixel((float *)data[2] + ((at.image * height + row) * width + column) * C,
                           data[0], HOLDS_FLOATS, C, &view, column, row, FILL);
}
