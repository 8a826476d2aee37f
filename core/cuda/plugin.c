// The plug-in's entry points: finding cards and opening one. No other card gets a context.
#include <stdio.h>
#include <stdlib.h>

#include "cuda/gpu.h"

static dnn_status count_cards(int *count) {
    DNN_TRY(gpu_start_driver());
    CU(cuDeviceGetCount(count));
    return DNN_OK;
}

static dnn_status read_capability(CUdevice card, int *capability) {
    int major, minor;
    CU(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card));
    CU(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card));
    *capability = 10 * major + minor;
    return DNN_OK;
}

static dnn_status describe_card(int index, char *description, size_t capacity) {
    CUdevice card;
    char name[96], bus[24];
    int capability;
    size_t bytes;
    DNN_TRY(gpu_start_driver());
    CU(cuDeviceGet(&card, index));
    CU(cuDeviceGetName(name, sizeof name, card));
    CU(cuDeviceGetPCIBusId(bus, sizeof bus, card));
    CU(cuDeviceTotalMem(&bytes, card));
    DNN_TRY(read_capability(card, &capability));
    snprintf(description, capacity, "%s (sm_%d, %.0f GiB, PCI %s)", name, capability,
             (double)bytes / (1 << 30), bus);
    return DNN_OK;
}

static dnn_status check_card(int index) {
    CUdevice card;
    int capability, mode;
    DNN_TRY(gpu_start_driver());
    CU(cuDeviceGet(&card, index));
    DNN_TRY(read_capability(card, &capability));
    DNN_TRY(gpu_check_fit(capability));
    CU(cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, card));
    if (mode != CU_COMPUTEMODE_PROHIBITED) return DNN_OK;
    return dnn_fail("the card's compute mode is Prohibited; as root, run nvidia-smi -i %d -c 0",
                    index);
}

static dnn_status connect(gpu_device *gpu, int index) {
    CUdevice card;
    DNN_TRY(check_card(index));
    DNN_TRY(describe_card(index, gpu->base.description, sizeof gpu->base.description));
    CU(cuDeviceGet(&card, index));
    DNN_TRY(read_capability(card, &gpu->base.capability));
    CU(cuDeviceGetAttribute(&gpu->processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, card));
    CU(cuDeviceGetAttribute(&gpu->most_shared,
                            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, card));
    CU(cuDevicePrimaryCtxSetFlags(card, CU_CTX_SCHED_BLOCKING_SYNC)); // waiting sleeps
    CU(cuDevicePrimaryCtxRetain(&gpu->context, card));
    CU(cuCtxSetCurrent(gpu->context));
    CU(cuStreamCreate(&gpu->stream, CU_STREAM_NON_BLOCKING));
    CU(cuStreamCreate(&gpu->other_stream, CU_STREAM_NON_BLOCKING));
    CU(cuEventCreate(&gpu->handover, CU_EVENT_DISABLE_TIMING));
    for (int i = 0; i < GPU_REPLAYS_AHEAD; i++)
        CU(cuEventCreate(&gpu->replayed[i], CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    return DNN_OK;
}

static dnn_status open_card(int index, dnn_device **out) {
    gpu_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu) return dnn_no_host_memory();
    gpu->base.backend = &gpu_backend;
    dnn_status status = connect(gpu, index);
    if (status == DNN_OK) *out = &gpu->base;
    else free(gpu);
    return status;
}

static dnn_status open_dry(int capability, dnn_device **out) {
    gpu_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu) return dnn_no_host_memory();
    *gpu = (gpu_device){.base = {.backend = &gpu_dry_backend, .capability = capability},
                        .dry = true,
                        .processors = 100,
                        .most_shared = (capability == 90 ? 227 : 99) << 10};
    snprintf(gpu->base.description, sizeof gpu->base.description, "sm_%d, compiling only",
             capability);
    *out = &gpu->base;
    return DNN_OK;
}

const dnn_gpu_plugin dnn_cuda_plugin = {
    .count = count_cards,
    .describe = describe_card,
    .check = check_card,
    .read_versions = gpu_read_versions,
    .open = open_card,
    .open_dry = open_dry,
};
