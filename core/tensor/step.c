#include "tensor/step.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "tensor/backend.h"

enum { ALIGNMENT = 256 };

// The step keeps a reference of its own, so the scratch never goes to the device's pool.
void dnn_step_link_prologue(dnn_step *step, int input, dnn_device *device) {
    dnn_step *prologue = step->attached[input];
    dnn_tensor *ends[] = {&step->op.operands[input], &prologue->op.operands[prologue->link]};
    int64_t bytes = dnn_round_up((int64_t)dnn_tensor_bytes(ends[1]), ALIGNMENT);
    prologue->scratch = (dnn_storage){.device = device, .bytes = (size_t)bytes, .references = 3};
    for (int i = 0; i < DNN_COUNT(ends); i++) {
        dnn_tensor_release(ends[i]);
        ends[i]->storage = &prologue->scratch;
        ends[i]->offset = 0;
    }
}

void dnn_step_wish(dnn_step *step, const dnn_wishes *wishes) {
    step->op.wishes = *wishes;
    for (int i = 0; i < DNN_MOST_ATTACHED; i++)
        if (step->attached[i]) dnn_step_wish(step->attached[i], wishes);
}

bool dnn_step_has_attached(const dnn_step *step) {
    for (int i = 0; i < DNN_MOST_ATTACHED; i++)
        if (step->attached[i]) return true;
    return false;
}

dnn_status dnn_step_prepare_attached(dnn_device *device, dnn_step *step) {
    for (int i = 0; i < DNN_MOST_ATTACHED; i++) {
        dnn_step *sweep = step->attached[i];
        if (!sweep) continue;
        dnn_step_drop_plan(sweep);
        sweep->primitive = device->backend->choose(device, &sweep->op);
        DNN_TRY(sweep->primitive->prepare(device, sweep));
    }
    return DNN_OK;
}

size_t dnn_step_workspace(const dnn_step *step) {
    size_t scratch = 0, most = step->workspace;
    for (int i = 0; i < DNN_MOST_ATTACHED; i++) {
        const dnn_step *sweep = step->attached[i];
        if (!sweep || step->absorbs) continue;
        scratch += sweep->scratch.bytes;
        if (sweep->workspace > most) most = sweep->workspace;
    }
    return scratch + (size_t)dnn_round_up((int64_t)most, ALIGNMENT);
}

dnn_status dnn_step_run(dnn_device *device, const dnn_step *step, void *workspace) {
    if (step->absorbs) return step->primitive->run(device, step, workspace);
    for (int i = 0; i < DNN_PRODUCT_INPUTS; i++) {
        if (!step->attached[i]) continue;
        step->attached[i]->scratch.data = workspace;
        workspace = (char *)workspace + step->attached[i]->scratch.bytes;
    }
    for (int i = 0; i < DNN_PRODUCT_INPUTS; i++)
        if (step->attached[i]) DNN_TRY(dnn_step_run(device, step->attached[i], workspace));
    DNN_TRY(step->primitive->run(device, step, workspace));
    const dnn_step *epilogue = step->attached[DNN_EPILOGUE];
    return epilogue ? dnn_step_run(device, epilogue, workspace) : DNN_OK;
}

void dnn_step_drop_plan(dnn_step *step) {
    if (step->plan && step->primitive->release) step->primitive->release(step->plan);
    step->plan = NULL;
}

void dnn_step_release(dnn_step *step) {
    dnn_op *op = &step->op;
    dnn_step_drop_plan(step);
    for (int i = 0; i < op->count; i++) dnn_tensor_release(&op->operands[i]);
    free(op->operands);
    free(op->sweep);
    free(op->update);
    for (int i = 0; i < DNN_MOST_ATTACHED; i++) {
        if (step->attached[i]) dnn_step_release(step->attached[i]);
        free(step->attached[i]);
    }
}
