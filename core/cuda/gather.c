// Launches kernels/gather.cu.
#include <stdlib.h>

#include "cuda/gpu.h"

// The most elements of a slice that one aligned access can move.
static int64_t vector_width(const dnn_tensor *x) {
    int64_t bits = x->shape[2] | 16 / dnn_dtype_bytes(x->dtype, 1);
    return bits & -bits;
}

static dnn_status request(dnn_device *device, const dnn_op *op, gpu_module **out) {
    const dnn_tensor *x = op->operands;
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\ntypedef %s T;\n",
                 dnn_dtype_names[x->dtype]);
    dnn_text_add(&source, "constexpr int V = %d;\nconstexpr i64 VECTORS = %lld;\n",
                 (int)vector_width(x), (long long)(x->shape[2] / vector_width(x)));
    return gpu_request(gpu_enter(device), &source, "gather.cu", out);
}

static gpu_gather_arguments arguments_of(const dnn_op *op) {
    const dnn_tensor *x = &op->operands[op->kind == DNN_SCATTER ? 2 : 0],
                     *indices = &op->operands[1];
    int64_t picks = indices->shape[0], vectors = x->shape[2] / vector_width(x);
    return (gpu_gather_arguments){.operands = gpu_operands(op, x->shape[0] * picks * vectors),
                                  .places = x->shape[1],
                                  .picks = picks,
                                  .terms = dnn_tensor_count(indices) / picks};
}

static dnn_status prepare_gather(dnn_device *device, dnn_step *step) {
    return request(device, &step->op, (gpu_module **)&step->plan);
}

static dnn_status run_gather(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_gather_arguments arguments = arguments_of(&step->op);
    return gpu_launch(gpu_enter(device), step->plan,
                      step->op.kind == DNN_BLEND ? "blend" : "gather",
                      gpu_grid_for(arguments.operands.items), &arguments);
}

const dnn_primitive gpu_gather = {.prepare = prepare_gather, .run = run_gather};

// A scatter first sorts its indices, and keeps their order at the start of the workspace. The rest
// serves the sort, and then holds the sums of bundles.
typedef struct {
    gpu_module *module;
    dnn_step sort;
    dnn_tensor operands[2];
    dnn_storage order;
} scatter_plan;

// Few picks do not repay a launch for their bundles.
static int64_t count_bundled(const dnn_op *op) {
    const int64_t *y = op->operands[0].shape, bundles = y[1] / GPU_BUNDLE;
    return op->is_distinct || bundles < 4 ? 0 : y[0] * bundles * y[2];
}

static dnn_status prepare_scatter(dnn_device *device, dnn_step *step) {
    const dnn_tensor *indices = &step->op.operands[1];
    scatter_plan *plan = step->plan = calloc(1, sizeof *plan);
    if (!plan) return dnn_no_host_memory();
    DNN_TRY(request(device, &step->op, &plan->module));
    if (step->op.is_distinct) return DNN_OK;
    plan->order.bytes = (size_t)dnn_round_up((int64_t)dnn_tensor_bytes(indices), 256);
    plan->operands[0] =
        (dnn_tensor){indices->storage, indices->offset, DNN_I32, 3, {1, indices->shape[0], 1}, {0}};
    plan->operands[1] = (dnn_tensor){&plan->order, 0, DNN_I32, 3, {1, indices->shape[0], 1}, {0}};
    plan->sort.op = (dnn_op){.kind = DNN_SORT, .count = 2, .operands = plan->operands};
    DNN_TRY(gpu_sort.prepare(device, &plan->sort));
    step->workspace =
        plan->order.bytes + (size_t)dnn_max((int64_t)plan->sort.workspace,
                                            dnn_dtype_bytes(DNN_F32, count_bundled(&step->op)));
    return DNN_OK;
}

static dnn_status run_scatter(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    scatter_plan *plan = step->plan;
    gpu_gather_arguments arguments = arguments_of(&step->op);
    if (!step->op.is_distinct) {
        arguments.order = plan->order.data = workspace;
        DNN_TRY(gpu_sort.run(device, &plan->sort, (char *)workspace + plan->order.bytes));
    }
    const dnn_tensor *x = &step->op.operands[2];
    if (count_bundled(&step->op) > 0) {
        arguments.bundles = (float *)((char *)workspace + plan->order.bytes);
        gpu_gather_arguments bundling = arguments;
        bundling.operands.items = count_bundled(&step->op) / vector_width(x);
        DNN_TRY(gpu_launch(gpu, plan->module, "sum_bundles", gpu_grid_for(bundling.operands.items),
                           &bundling));
    }
    const bool fills_all = step->op.is_distinct && arguments.picks == arguments.places;
    if (!gpu->dry && !fills_all)
        CU(cuMemsetD8Async((CUdeviceptr)dnn_tensor_data(x), 0, dnn_tensor_bytes(x), gpu->stream));
    return gpu_launch(gpu, plan->module, "scatter", gpu_grid_for(arguments.operands.items),
                      &arguments);
}

const dnn_primitive gpu_scatter = {.prepare = prepare_scatter, .run = run_scatter, .release = free};
