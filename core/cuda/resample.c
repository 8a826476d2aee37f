// Launches kernels/resample.cu.
#include "cuda/gpu.h"

// A view takes more loads than a pixel's taps do, so a thread makes several pixels if there are
// enough of them to fill the card.
static int rows_each(const dnn_tensor *to) {
    return dnn_tensor_count(to) / to->shape[1] >= 1 << 20 ? 4 : 1;
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    const dnn_op *op = &step->op;
    const dnn_tensor *from = &op->operands[0], *to = &op->operands[2];
    if (to->shape[2] * to->shape[3] > INT32_MAX)
        return dnn_fail("an image is too large to resample");
    dnn_text source = {0};
    dnn_text_add(&source, "constexpr int C = %d, ROWS = %d;\n", (int)to->shape[1], rows_each(to));
    dnn_text_add(&source, "constexpr int HOLDS_FLOATS = %d, SHARED_WIDTH = %d;\n",
                 from->dtype == DNN_F32, op->resample.is_shared ? (int)from->shape[3] : 0);
    dnn_text_add(&source, "constexpr float FILL = %a;\n", (double)(float)op->resample.fill);
    return gpu_request(gpu_enter(device), &source, "resample.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_tensor *to = &step->op.operands[2];
    const int64_t down = dnn_ceil_div(to->shape[2], rows_each(to)), across = to->shape[3];
    const int64_t items = to->shape[0] * down * across;
    gpu_resample_arguments arguments = {gpu_operands(&step->op, items), gpu_plane_of(down, across),
                                        (int)to->shape[2]};
    return gpu_launch(gpu_enter(device), step->plan, "resample", gpu_grid_for(items), &arguments);
}

const dnn_primitive gpu_resample = {.prepare = prepare, .run = run};
