// Uploads from pinned memory, on a stream of their own, so that they overlap the kernels.
#include "cuda/gpu.h"

static dnn_status allocate(dnn_device *device, size_t bytes, void **data) {
    gpu_enter(device);
    CU(cuMemHostAlloc(data, bytes, 0));
    return DNN_OK;
}

static void release(dnn_device *device, void *data) {
    gpu_enter(device);
    cuMemFreeHost(data);
}

static dnn_status set_mark(dnn_device *device, void **mark) {
    gpu_device *gpu = gpu_enter(device);
    if (!*mark)
        CU(cuEventCreate((CUevent *)mark, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    CU(cuEventRecord(*mark, gpu->stream));
    return DNN_OK;
}

static void drop_mark(dnn_device *device, void *mark) {
    gpu_enter(device);
    cuEventDestroy(mark);
}

static dnn_status upload(dnn_device *device, void *to, const void *from, size_t bytes, void *mark) {
    gpu_device *gpu = gpu_enter(device);
    if (!gpu->side_stream) CU(cuStreamCreate(&gpu->side_stream, CU_STREAM_NON_BLOCKING));
    CU(cuStreamWaitEvent(gpu->side_stream, mark, 0));
    CU(cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, gpu->side_stream));
    CU_WAIT(cuStreamSynchronize(gpu->side_stream));
    return DNN_OK;
}

const dnn_staging gpu_staging = {allocate, release, set_mark, drop_mark, upload};
