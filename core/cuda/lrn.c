// Launches kernels/lrn.cu.
#include "cuda/gpu.h"

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    const dnn_op *op = &step->op;
    const dnn_tensor *x = &op->operands[0];
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\ntypedef %s T;\n",
                 dnn_dtype_names[x->dtype]);
    dnn_text_add(&source, "constexpr int C = %d, V = %d, SIZE = %d, BACKWARD = %d;\n",
                 (int)x->shape[1], gpu_channels_each(x), op->lrn.size, op->kind == DNN_LRN_GRAD);
    return gpu_request(gpu_enter(device), &source, "lrn.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    int64_t items = dnn_tensor_count(op->operands) / gpu_channels_each(op->operands);
    gpu_lrn_arguments arguments = {gpu_operands(op, items), (float)op->lrn.k,
                                   (float)(op->lrn.alpha / op->lrn.size), (float)op->lrn.beta};
    return gpu_launch(gpu_enter(device), step->plan, "lrn", gpu_grid_for(items), &arguments);
}

const dnn_primitive gpu_lrn = {.prepare = prepare, .run = run};
