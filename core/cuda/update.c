// Launches kernels/update.cu.
#include "optim/update.h"

#include "cuda/gpu.h"

_Static_assert(sizeof(gpu_update_arguments) <= 4096, "a launch's arguments must fit in 4 kB");
_Static_assert(GPU_UPDATE_CHUNK == 4 * GPU_BLOCK, "a thread takes four elements");

static int chunk_count(const dnn_tensor *slot) {
    return (int)dnn_ceil_div(dnn_tensor_count(slot), GPU_UPDATE_CHUNK);
}

static int all_chunks(const dnn_op *op) {
    int chunks = 0;
    for (int i = 0; i < op->update->slots; i++) chunks += chunk_count(dnn_update_slot(op, i));
    return chunks;
}

static short type_of(const dnn_tensor *tensor) {
    return tensor->dtype == DNN_F16 ? GPU_F16 : tensor->dtype == DNN_BF16 ? GPU_BF16 : GPU_F32;
}

static gpu_slot describe_slot(const dnn_op *op, int index, int first_chunk) {
    const dnn_tensor *slot = dnn_update_slot(op, index);
    return (gpu_slot){
        .weight = dnn_tensor_data(&slot[DNN_WEIGHT]),
        .first = dnn_tensor_data(&slot[DNN_FIRST_MOMENT]),
        .second = dnn_tensor_data(&slot[DNN_SECOND_MOMENT]),
        .gradient = dnn_tensor_data(&slot[DNN_GRADIENT]),
        .copy = dnn_tensor_data(&slot[DNN_COPY]),
        .count = dnn_tensor_count(slot),
        .rate = op->update->multipliers[index].rate,
        .decay = op->update->multipliers[index].decay,
        .delay = op->update->multipliers[index].delay,
        .first_chunk = first_chunk,
        .gradient_type = type_of(&slot[DNN_GRADIENT]),
        .copy_type = type_of(&slot[DNN_COPY]),
    };
}

// Launches a kernel for each batch of parameters, with a block for each chunk or each parameter.
static dnn_status launch_batches(gpu_device *gpu, const dnn_step *step,
                                 gpu_update_arguments *arguments, const char *kernel,
                                 bool by_chunk) {
    const dnn_op *op = &step->op;
    for (int first = 0, chunk = 0; first < op->update->slots; first += GPU_UPDATE_BATCH) {
        arguments->slot_count = (int)dnn_min(op->update->slots - first, GPU_UPDATE_BATCH);
        arguments->by_slot = arguments->by_chunk + arguments->chunks + first;
        for (int i = 0; i < arguments->slot_count; i++) {
            arguments->slots[i] = describe_slot(op, first + i, chunk);
            chunk += chunk_count(dnn_update_slot(op, first + i));
        }
        int blocks = by_chunk ? chunk - arguments->slots[0].first_chunk : arguments->slot_count;
        DNN_TRY(
            gpu_launch(gpu, step->plan, kernel, (gpu_grid){blocks, {GPU_BLOCK, 1, 1}}, arguments));
    }
    return DNN_OK;
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_op *op = &step->op;
    gpu_update_arguments arguments = {
        .rule = op->update->rule,
        .control = dnn_tensor_data(&op->operands[DNN_CONTROL]),
        .rate = dnn_tensor_data(&op->operands[DNN_RATE]),
        .momentum = dnn_tensor_data(&op->operands[DNN_MOMENTUM]),
        .decay = dnn_tensor_data(&op->operands[DNN_DECAY]),
        .by_chunk = workspace,
        .chunks = all_chunks(op),
    };
    DNN_TRY(launch_batches(gpu, step, &arguments, "measure", true));
    if (arguments.rule.trust_kind != DNN_TRUST_NONE)
        DNN_TRY(launch_batches(gpu, step, &arguments, "total", false));
    DNN_TRY(gpu_launch(gpu, step->plan, "decide", gpu_grid_for(1), &arguments));
    return launch_batches(gpu, step, &arguments, "apply", true);
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    dnn_text source = {0};
    step->workspace =
        (size_t)(all_chunks(&step->op) + step->op.update->slots) * sizeof(gpu_squares);
    return gpu_request(gpu_enter(device), &source, "update.cu", (gpu_module **)&step->plan);
}

const dnn_primitive gpu_update = {.prepare = prepare, .run = run};
