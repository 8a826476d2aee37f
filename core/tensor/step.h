// A step is an op made ready to run, with the sweeps that the compiler has attached to it.
//
// A prologue computes one of a product's inputs, which then needs no memory of its own. An epilogue
// is the first sweep to read a product's result. A kernel that absorbs them does their work as it
// reads and writes. Any other kernel has them run apart, with the prologues' results in the
// workspace, so attaching a sweep never changes what is computed.
#pragma once

#include "tensor/op.h"

typedef struct dnn_step dnn_step;

// One backend's way to compute one kind of op. Only `run` is required.
typedef struct {
    dnn_status (*prepare)(dnn_device *device, dnn_step *step); // may overwrite the op's results
    dnn_status (*run)(dnn_device *device, const dnn_step *step, void *workspace);
    void (*release)(void *plan);
    bool needs_host; // it waits for the device, so a program that has it cannot be recorded
} dnn_primitive;

enum { DNN_PRODUCT_INPUTS = 2, DNN_EPILOGUE = DNN_PRODUCT_INPUTS, DNN_MOST_ATTACHED };

// Storage can move between runs, so a plan holds no addresses.
struct dnn_step {
    dnn_op op;
    const dnn_primitive *primitive;
    void *plan;
    const char *kernel; // the name of the kernel that a backend has chosen, if it had a choice
    int aside_until;    // if not 0, it may run beside the steps before that one, counted from 1
    size_t workspace;   // the scratch bytes that the primitive needs
    bool can_reverse;   // the primitive can start from the end of its operands
    bool is_reversed;   // and it is to, since that part is likelier to be in cache

    dnn_step *attached[DNN_MOST_ATTACHED]; // a sweep or NULL for each of a product's operands
    bool absorbs;                          // the primitive does the work of them all

    // An attached sweep's own operand `link` is the product's. An epilogue that stores to it
    // replaces the product's result, which nothing else reads.
    int link;
    bool is_kept;        // a prologue's result has memory, since later steps read it too
    dnn_storage scratch; // stands for a prologue's part of the workspace
};

// Gives a prologue's result and the input that it computes a common place in the workspace.
void dnn_step_link_prologue(dnn_step *step, int input, dnn_device *device);

void dnn_step_wish(dnn_step *step, const dnn_wishes *wishes);
bool dnn_step_has_attached(const dnn_step *step);

// Prepares the attached sweeps to run apart.
dnn_status dnn_step_prepare_attached(dnn_device *device, dnn_step *step);

// The bytes of workspace that `dnn_step_run` needs.
size_t dnn_step_workspace(const dnn_step *step);

dnn_status dnn_step_run(dnn_device *device, const dnn_step *step, void *workspace);

void dnn_step_drop_plan(dnn_step *step);
void dnn_step_release(dnn_step *step);
