#include "program/program.h"

#include <stdlib.h>

#include "base/clock.h"

static void drop_plan(dnn_step *step) {
    if (step->plan && step->primitive->release) step->primitive->release(step->plan);
    step->plan = NULL;
}

static dnn_status prepare_step(dnn_device *device, dnn_step *step) {
    drop_plan(step);
    step->primitive = device->backend->choose(device, &step->op);
    if (!step->primitive)
        return dnn_fail("%s cannot compute this op in %s", device->name,
                        dnn_dtype_names[step->op.operands[0].dtype]);
    return step->primitive->prepare ? step->primitive->prepare(device, step) : DNN_OK;
}

dnn_status dnn_program_prepare(dnn_program *program) {
    dnn_device *device = program->device;
    for (int i = 0; i < program->count; i++) {
        dnn_step *step = &program->steps[i];
        DNN_TRY(prepare_step(device, step));
        if (step->workspace > program->workspace) program->workspace = step->workspace;
    }
    if (device->backend->compile) DNN_TRY(device->backend->compile(device));
    return dnn_reserve_workspace(device, program->workspace);
}

static dnn_status run_step(dnn_device *device, const dnn_step *step) {
    return step->primitive->run(device, step, device->workspace->data);
}

static dnn_status run_steps(const dnn_program *program, bool with_marks) {
    dnn_device *device = program->device;
    for (int i = 0; i < program->count; i++) {
        if (with_marks) DNN_TRY(device->backend->mark(device, i));
        DNN_TRY(run_step(device, &program->steps[i]));
    }
    return with_marks ? device->backend->mark(device, program->count) : DNN_OK;
}

static void drop_recording(dnn_device *device, void **recording) {
    if (*recording) device->backend->drop_recording(device, *recording);
    *recording = NULL;
}

static dnn_status record(const dnn_program *program, bool with_marks, void **recording) {
    dnn_device *device = program->device;
    DNN_TRY(device->backend->begin_recording(device));
    dnn_status status = run_steps(program, with_marks);
    if (status == DNN_OK) return device->backend->end_recording(device, recording);
    device->backend->end_recording(device, NULL);
    return status;
}

dnn_status dnn_program_run(dnn_program *program) {
    dnn_device *device = program->device;
    DNN_TRY(dnn_reserve_workspace(device, program->workspace));
    // The first run is direct: libraries load their kernels in it, and it may be the only one.
    if (!program->has_run || !device->backend->replay) {
        program->has_run = true;
        return run_steps(program, false);
    }
    if (program->recorded_moves != device->moves) drop_recording(device, &program->recording);
    if (!program->recording) {
        DNN_TRY(record(program, false, &program->recording));
        program->recorded_moves = device->moves;
    }
    return device->backend->replay(device, program->recording);
}

static dnn_status profile_recording(const dnn_program *program, double *seconds) {
    dnn_device *device = program->device;
    void *recording = NULL;
    DNN_TRY(record(program, true, &recording));
    dnn_status status = device->backend->replay(device, recording);
    for (int i = 0; i < program->count && status == DNN_OK; i++)
        status = device->backend->between(device, i, &seconds[i]);
    drop_recording(device, &recording);
    return status;
}

dnn_status dnn_program_profile(dnn_program *program, double *seconds) {
    dnn_device *device = program->device;
    DNN_TRY(dnn_reserve_workspace(device, program->workspace));
    if (device->backend->mark) return profile_recording(program, seconds);
    for (int i = 0; i < program->count; i++) {
        double start = dnn_clock();
        DNN_TRY(run_step(device, &program->steps[i]));
        seconds[i] = dnn_clock() - start;
    }
    return DNN_OK;
}

void dnn_program_release(dnn_program *program) {
    drop_recording(program->device, &program->recording);
    for (int i = 0; i < program->count; i++) {
        dnn_op *op = &program->steps[i].op;
        drop_plan(&program->steps[i]);
        for (int k = 0; k < op->count; k++) dnn_tensor_release(&op->operands[k]);
        free(op->operands);
        free(op->sweep);
        free(op->update);
    }
    free(program->steps);
    *program = (dnn_program){0};
}
