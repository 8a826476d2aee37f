#include "program/program.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "program/ranks.h"

static const dnn_primitive *choose(const dnn_device *device, const dnn_op *op) {
    if (op->kind != DNN_ALL_REDUCE) return device->backend->choose(device, op);
    return device->is_linked ? &device->backend->link->all_reduce : &dnn_all_reduce_on_host;
}

static dnn_status prepare_step(dnn_device *device, dnn_step *step) {
    dnn_step_drop_plan(step);
    step->primitive = choose(device, &step->op);
    if (!step->primitive)
        return dnn_fail("%s cannot compute this op in %s", device->name,
                        dnn_dtype_names[step->op.operands[0].dtype]);
    return step->primitive->prepare ? step->primitive->prepare(device, step) : DNN_OK;
}

static dnn_status reserve_workspace(const dnn_program *program) {
    return dnn_reserve_workspace(program->device, program->workspace + program->aside_workspace);
}

// Each large step that can starts where the one before it ended, since that part is still in cache.
static void choose_direction(dnn_step *step, bool *ended_at_end) {
    enum { LARGE = 1 << 20 }; // Fewer elements neither gain from the cache nor empty it.
    dnn_step *const *apart = step->absorbs ? (dnn_step *[DNN_MOST_ATTACHED]){0} : step->attached;
    for (int i = 0; i < DNN_PRODUCT_INPUTS; i++)
        if (apart[i]) choose_direction(apart[i], ended_at_end);
    int64_t largest = 0;
    for (int i = 0; i < step->op.count; i++)
        largest = dnn_max(largest, dnn_tensor_count(&step->op.operands[i]));
    if (largest >= LARGE) {
        step->is_reversed = step->can_reverse && *ended_at_end;
        *ended_at_end = !step->is_reversed;
    }
    if (apart[DNN_EPILOGUE]) choose_direction(apart[DNN_EPILOGUE], ended_at_end);
}

dnn_status dnn_program_prepare(dnn_program *program) {
    dnn_device *device = program->device;
    for (int i = 0; i < program->count; i++) DNN_TRY(prepare_step(device, &program->steps[i]));
    if (device->backend->select)
        DNN_TRY(device->backend->select(device, program->steps, program->count));
    bool ended_at_end = true;
    for (int i = 0; i < program->count; i++) {
        dnn_step *step = &program->steps[i];
        if (!step->absorbs) DNN_TRY(dnn_step_prepare_attached(device, step));
        choose_direction(step, &ended_at_end);
        program->needs_host |= step->primitive->needs_host;
        size_t *most = step->aside_until ? &program->aside_workspace : &program->workspace;
        *most = (size_t)dnn_max((int64_t)*most, (int64_t)dnn_step_workspace(step));
    }
    if (device->backend->compile) DNN_TRY(device->backend->compile(device));
    return reserve_workspace(program);
}

static dnn_status run_step(const dnn_program *program, const dnn_step *step) {
    char *workspace = program->device->workspace->data;
    if (step->aside_until) workspace += program->workspace;
    return dnn_step_run(program->device, step, workspace);
}

// These three are the ways to run all steps.
typedef dnn_status run_all(const dnn_program *program);

static dnn_status run_in_order(const dnn_program *program) {
    for (int i = 0; i < program->count; i++) DNN_TRY(run_step(program, &program->steps[i]));
    return DNN_OK;
}

static dnn_status run_with_marks(const dnn_program *program) {
    dnn_device *device = program->device;
    for (int i = 0; i < program->count; i++) {
        DNN_TRY(device->backend->mark(device, i));
        DNN_TRY(run_step(program, &program->steps[i]));
    }
    return device->backend->mark(device, program->count);
}

static dnn_status run_overlapped(const dnn_program *program) {
    dnn_device *device = program->device;
    for (int i = 0, join_before = 0; i < program->count; i++) {
        const dnn_step *step = &program->steps[i];
        if (step->aside_until) DNN_TRY(device->backend->step_aside(device));
        dnn_status status = run_step(program, step);
        if (step->aside_until) {
            device->backend->step_back(device);
            join_before = step->aside_until - 1;
        }
        DNN_TRY(status);
        if (i + 1 == join_before) DNN_TRY(device->backend->join(device));
    }
    return DNN_OK;
}

static void drop_recording(dnn_device *device, void **recording) {
    if (*recording) device->backend->drop_recording(device, *recording);
    *recording = NULL;
}

static dnn_status record(const dnn_program *program, run_all *run, void **recording) {
    dnn_device *device = program->device;
    DNN_TRY(device->backend->begin_recording(device));
    dnn_status status = run(program);
    if (status == DNN_OK) return device->backend->end_recording(device, recording);
    device->backend->end_recording(device, NULL);
    return status;
}

dnn_status dnn_program_run(dnn_program *program) {
    dnn_device *device = program->device;
    DNN_TRY(reserve_workspace(program));
    // The first run is direct: libraries load their kernels in it, and it may be the only one.
    if (!program->has_run || !device->backend->replay || program->needs_host) {
        program->has_run = true;
        return run_in_order(program);
    }
    if (program->recorded_moves != device->moves) drop_recording(device, &program->recording);
    if (!program->recording) {
        DNN_TRY(record(program, run_overlapped, &program->recording));
        program->recorded_moves = device->moves;
    }
    return device->backend->replay(device, program->recording);
}

static dnn_status profile_recording(const dnn_program *program, double *seconds) {
    dnn_device *device = program->device;
    void *recording = NULL;
    DNN_TRY(record(program, run_with_marks, &recording));
    dnn_status status = device->backend->replay(device, recording);
    for (int i = 0; i < program->count && status == DNN_OK; i++)
        status = device->backend->between(device, i, &seconds[i]);
    drop_recording(device, &recording);
    return status;
}

dnn_status dnn_program_profile(dnn_program *program, double *seconds) {
    dnn_device *device = program->device;
    DNN_TRY(reserve_workspace(program));
    if (device->backend->mark && !program->needs_host) return profile_recording(program, seconds);
    for (int i = 0; i < program->count; i++) {
        double start = dnn_clock();
        DNN_TRY(run_step(program, &program->steps[i]));
        DNN_TRY(device->backend->synchronize(device));
        seconds[i] = dnn_clock() - start;
    }
    return DNN_OK;
}

void dnn_program_release(dnn_program *program) {
    drop_recording(program->device, &program->recording);
    for (int i = 0; i < program->count; i++) dnn_step_release(&program->steps[i]);
    free(program->steps);
    *program = (dnn_program){0};
}
