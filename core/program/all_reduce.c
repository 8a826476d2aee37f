// Sums tensors over the ranks as one message. MPI has no 16-bit floats, so all go as f32.
#include <stdlib.h>

#include "program/ranks.h"

static size_t element_count(const dnn_op *op) {
    size_t count = 0;
    for (int i = 0; i < op->count / 2; i++) count += (size_t)dnn_tensor_count(&op->operands[i]);
    return count;
}

// Narrower numbers are widened in place, from the last one back.
static dnn_status pack(dnn_device *device, const dnn_tensor *tensor, float *numbers) {
    DNN_TRY(device->backend->download(device, numbers, dnn_tensor_data(tensor),
                                      dnn_tensor_bytes(tensor)));
    for (int64_t i = dnn_tensor_count(tensor) - 1; tensor->dtype != DNN_F32 && i >= 0; i--) {
        float wide = (float)dnn_read_number(tensor->dtype, numbers, i);
        memcpy(&numbers[i], &wide, sizeof wide);
    }
    return DNN_OK;
}

static dnn_status unpack(dnn_device *device, const dnn_tensor *tensor, float *numbers) {
    for (int64_t i = 0; tensor->dtype != DNN_F32 && i < dnn_tensor_count(tensor); i++) {
        float wide;
        memcpy(&wide, &numbers[i], sizeof wide);
        dnn_write_number(tensor->dtype, numbers, i, wide);
    }
    return device->backend->upload(device, dnn_tensor_data(tensor), numbers,
                                   dnn_tensor_bytes(tensor));
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    step->plan = calloc(element_count(&step->op) + 1, sizeof(float));
    return step->plan ? DNN_OK : dnn_no_host_memory();
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    int terms = step->op.count / 2;
    const dnn_tensor *own = step->op.operands, *sums = own + terms;
    float *at = step->plan;
    for (int i = 0; i < terms; at += dnn_tensor_count(&own[i++]))
        DNN_TRY(pack(device, &own[i], at));
    if (dnn_world) DNN_TRY(dnn_world->sum(step->plan, element_count(&step->op)));
    at = step->plan;
    for (int i = 0; i < terms; at += dnn_tensor_count(&own[i++]))
        DNN_TRY(unpack(device, &sums[i], at));
    return DNN_OK;
}

const dnn_primitive dnn_all_reduce_on_host = {
    .prepare = prepare, .run = run, .release = free, .needs_host = true};
