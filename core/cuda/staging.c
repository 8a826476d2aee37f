// Uploads. Those from pinned memory have a stream of their own, so that they overlap the kernels.
// All others pass through a ring of pinned slots, because CUDA does not promise that an
// asynchronous copy has read pageable memory by the time that it returns.
#include <stdlib.h>

#include "cuda/gpu.h"

// A step takes a slot or two, so the ring lets the host stay all its replays ahead.
enum { SLOTS = 4 * GPU_REPLAYS_AHEAD, SLOT_BYTES = 128 << 10 };

typedef struct gpu_upload_ring {
    void *memory;       // NULL if the system refused to pin it, as WSL2 may
    void *marks[SLOTS]; // each is reached when the device has read its slot
    unsigned uses;
} gpu_upload_ring;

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

static dnn_status upload_through_slot(gpu_device *gpu, char *to, const char *from, size_t bytes) {
    gpu_upload_ring *ring = gpu->upload_ring;
    size_t slot = ring->uses++ % SLOTS;
    char *pinned = (char *)ring->memory + slot * SLOT_BYTES;
    if (ring->marks[slot]) CU_WAIT(cuEventSynchronize(ring->marks[slot]));
    memcpy(pinned, from, bytes);
    CU(cuMemcpyHtoDAsync((CUdeviceptr)to, pinned, bytes, gpu->stream));
    return set_mark(&gpu->base, &ring->marks[slot]);
}

dnn_status gpu_upload(dnn_device *device, void *to, const void *from, size_t bytes) {
    gpu_device *gpu = gpu_enter(device);
    uint32_t word;
    if (bytes == sizeof word && (uintptr_t)to % sizeof word == 0) { // it travels in the command
        memcpy(&word, from, sizeof word);
        CU(cuMemsetD32Async((CUdeviceptr)to, word, 1, gpu->stream));
        return DNN_OK;
    }
    if (!gpu->upload_ring) {
        gpu->upload_ring = calloc(1, sizeof *gpu->upload_ring);
        if (!gpu->upload_ring) return dnn_no_host_memory();
        void *memory;
        if (cuMemHostAlloc(&memory, (size_t)SLOTS * SLOT_BYTES, 0) == CUDA_SUCCESS)
            gpu->upload_ring->memory = memory;
    }
    if (!gpu->upload_ring->memory) {
        CU(cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, gpu->stream));
        CU_WAIT(cuStreamSynchronize(gpu->stream));
        return DNN_OK;
    }
    for (size_t done = 0; done < bytes; done += SLOT_BYTES) {
        size_t length = (size_t)dnn_min((int64_t)(bytes - done), SLOT_BYTES);
        DNN_TRY(upload_through_slot(gpu, (char *)to + done, (const char *)from + done, length));
    }
    return DNN_OK;
}
