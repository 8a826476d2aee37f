// Finds and opens devices. Nothing of CUDA is loaded until a GPU is asked for.
#pragma once

#include "tensor/backend.h"

// `name` is "cpu", "cuda:N", or "dry:CAPABILITY" for a GPU that compiles but does not run.
// One name always gives the same device.
dnn_status dnn_device_open(const char *name, dnn_device **out);

// Fails, with the reason, if this machine or this build cannot use GPUs.
dnn_status dnn_gpu_count(int *count);
dnn_status dnn_gpu_describe(int index, char *description, size_t capacity);

// Fails, with the cure, if this build cannot use that card. It does not open the card.
dnn_status dnn_gpu_check(int index);

// Needs no driver.
dnn_status dnn_gpu_read_versions(dnn_gpu_versions *out);
