#include "program/program.h"

#include <stdlib.h>

#include "base/clock.h"

static void drop_plan(dnn_step *step) {
    if (step->plan && step->primitive->release) step->primitive->release(step->plan);
    step->plan = NULL;
}

static dnn_status prepare_step(dnn_device *device, dnn_step *step) {
    drop_plan(step);
    step->primitive = device->backend->choose(&step->op);
    if (!step->primitive)
        return dnn_fail("%s cannot compute this op in %s", device->name,
                        dnn_dtype_names[step->op.operands[0].dtype]);
    return step->primitive->prepare ? step->primitive->prepare(device, step) : DNN_OK;
}

static dnn_status reserve_workspace(dnn_device *device, size_t bytes) {
    if (!device->workspace) return dnn_storage_new(device, bytes, &device->workspace);
    return dnn_storage_reserve(device->workspace, bytes);
}

dnn_status dnn_program_prepare(dnn_program *program) {
    dnn_device *device = program->device;
    for (int i = 0; i < program->count; i++) {
        dnn_step *step = &program->steps[i];
        DNN_TRY(prepare_step(device, step));
        if (step->workspace > program->workspace) program->workspace = step->workspace;
    }
    if (device->backend->compile) DNN_TRY(device->backend->compile(device));
    return reserve_workspace(device, program->workspace);
}

// A stretch of a program's steps, to run some number of times.
typedef struct {
    int first, count, repeats;
} stretch;

static dnn_status run_steps(const dnn_program *program, stretch steps) {
    dnn_device *device = program->device;
    for (int i = 0; i < steps.count * steps.repeats; i++) {
        const dnn_step *step = &program->steps[steps.first + i % steps.count];
        DNN_TRY(step->primitive->run(device, step, device->workspace->data));
    }
    return DNN_OK;
}

static void drop_recording(dnn_device *device, void **recording) {
    if (*recording) device->backend->drop_recording(device, *recording);
    *recording = NULL;
}

static dnn_status record(const dnn_program *program, stretch steps, void **recording) {
    dnn_device *device = program->device;
    DNN_TRY(device->backend->begin_recording(device));
    dnn_status status = run_steps(program, steps);
    if (status == DNN_OK) return device->backend->end_recording(device, recording);
    device->backend->end_recording(device, NULL);
    return status;
}

dnn_status dnn_program_run(dnn_program *program) {
    dnn_device *device = program->device;
    stretch all = {0, program->count, 1};
    DNN_TRY(reserve_workspace(device, program->workspace));
    // The first run is direct: libraries load their kernels in it, and it may be the only one.
    if (!program->has_run || !device->backend->replay) {
        program->has_run = true;
        return run_steps(program, all);
    }
    if (program->recorded_moves != device->moves) drop_recording(device, &program->recording);
    if (!program->recording) {
        DNN_TRY(record(program, all, &program->recording));
        program->recorded_moves = device->moves;
    }
    return device->backend->replay(device, program->recording);
}

static dnn_status time_once(dnn_program *program, stretch steps, void *recording, double *seconds) {
    dnn_device *device = program->device;
    DNN_TRY(device->backend->synchronize(device));
    double start = dnn_clock();
    DNN_TRY(recording ? device->backend->replay(device, recording) : run_steps(program, steps));
    DNN_TRY(device->backend->synchronize(device));
    *seconds = (dnn_clock() - start) / steps.repeats;
    return DNN_OK;
}

dnn_status dnn_program_time(dnn_program *program, int step, int repeats, double *seconds) {
    stretch steps = {step, 1, repeats};
    void *recording = NULL;
    if (program->device->backend->replay) DNN_TRY(record(program, steps, &recording));
    dnn_status status = time_once(program, steps, recording, seconds); // warms up
    if (status == DNN_OK) status = time_once(program, steps, recording, seconds);
    drop_recording(program->device, &recording);
    return status;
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
