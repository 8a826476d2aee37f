// Launches kernels/resample.cu.
#include "cuda/gpu.h"

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    const dnn_op *op = &step->op;
    const dnn_tensor *from = &op->operands[0], *to = &op->operands[2];
    dnn_text source = {0};
    dnn_text_add(&source, "constexpr int C = %d, H = %d, W = %d;\n", (int)to->shape[1],
                 (int)to->shape[2], (int)to->shape[3]);
    dnn_text_add(&source, "constexpr int HOLDS_FLOATS = %d, SHARED_WIDTH = %d;\n",
                 from->dtype == DNN_F32, op->resample.is_shared ? (int)from->shape[3] : 0);
    dnn_text_add(&source, "constexpr float FILL = %a;\n", (double)(float)op->resample.fill);
    return gpu_request(gpu_enter(device), &source, "resample.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_tensor *to = &step->op.operands[2];
    gpu_arguments arguments = gpu_operands(&step->op, dnn_tensor_count(to) / to->shape[1]);
    return gpu_launch(gpu_enter(device), step->plan, "resample", gpu_grid_for(arguments.items),
                      &arguments);
}

const dnn_primitive gpu_resample = {.prepare = prepare, .run = run};
