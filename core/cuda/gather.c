// Launches kernels/gather.cu.
#include "cuda/gpu.h"

static int64_t slice_bytes(const dnn_op *op) {
    return dnn_dtype_bytes(op->operands[0].dtype, op->operands[0].shape[2]);
}

static int unit_bytes(const dnn_op *op) {
    if (op->kind == DNN_SCATTER) return sizeof(float);
    return slice_bytes(op) % 16 == 0 ? 16 : slice_bytes(op) % 4 == 0 ? 4 : 1;
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    int bytes = unit_bytes(&step->op);
    dnn_text source = {0};
    dnn_text_add(&source, "typedef %s Unit;\n",
                 bytes == 16  ? "uint4"
                 : bytes == 4 ? "int"
                              : "char");
    return gpu_request(gpu_enter(device), &source, "gather.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    bool gathers = op->kind == DNN_GATHER;
    const dnn_tensor *x = &op->operands[gathers ? 0 : 2];
    int64_t inner = slice_bytes(op) / unit_bytes(op), picks = op->operands[1].shape[0];
    int64_t items = x->shape[0] * inner * (gathers ? picks : 1);
    gpu_gather_arguments arguments = {gpu_operands(op, items), x->shape[1], picks, inner};
    return gpu_launch(gpu_enter(device), step->plan, gathers ? "gather" : "scatter",
                      gpu_grid_for(items), &arguments);
}

const dnn_primitive gpu_gather = {.prepare = prepare, .run = run};
