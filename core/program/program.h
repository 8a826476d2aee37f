// A program: a list of primitives with their operands, prepared once and run many times.
#pragma once

#include "tensor/backend.h"

// The caller fills in the device and each step's op. The program owns all that they point to.
typedef struct {
    dnn_device *device;
    int count;
    dnn_step *steps;
    size_t workspace, aside_workspace; // the second follows the first
    bool needs_host;
    bool has_run;
    void *recording;
    unsigned recorded_moves;
} dnn_program;

// Plans and compiles the steps. After a failure it may be called again.
dnn_status dnn_program_prepare(dnn_program *program);
dnn_status dnn_program_run(dnn_program *program);

// Runs once too, but waits, and gives the seconds that each step took.
dnn_status dnn_program_profile(dnn_program *program, double *seconds);

void dnn_program_release(dnn_program *program);
