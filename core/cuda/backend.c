// Memory, copies and CUDA graphs.
#include <stdlib.h>

#include "base/clock.h"
#include "cuda/gpu.h"

gpu_device *gpu_enter(dnn_device *device) {
    gpu_device *gpu = (gpu_device *)device;
    if (!gpu->dry) cuCtxSetCurrent(gpu->context); // if this fails, so does the next call
    return gpu;
}

dnn_status gpu_check(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return DNN_OK;
    const char *reason = NULL;
    cuGetErrorString(result, &reason);
    dnn_set_message("CUDA: %s in %.*s", reason ? reason : "unknown error", (int)strcspn(call, "("),
                    call);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? DNN_NO_MEMORY : DNN_FAILED;
}

static dnn_status synchronize(dnn_device *device) {
    CU_WAIT(cuStreamSynchronize(gpu_enter(device)->stream));
    return DNN_OK;
}

static dnn_status allocate(dnn_device *device, size_t bytes, void **data) {
    CUdeviceptr address;
    gpu_enter(device);
    CU(cuMemAlloc(&address, bytes));
    memcpy(data, &address, sizeof address);
    return DNN_OK;
}

static void release(dnn_device *device, void *data) {
    if (data && synchronize(device) == DNN_OK) cuMemFree((CUdeviceptr)data);
}

static size_t free_bytes(dnn_device *device) {
    size_t available = 0, total;
    gpu_enter(device);
    cuMemGetInfo(&available, &total);
    return available;
}

// Waking from a sleep takes longer than an eager op does, so a short wait is spent awake.
static dnn_status wait_briefly_awake(dnn_device *device) {
    const double until = dnn_clock() + 50e-6;
    while (dnn_clock() < until)
        if (cuStreamQuery(gpu_enter(device)->stream) == CUDA_SUCCESS) return DNN_OK;
    return synchronize(device);
}

static dnn_status download(dnn_device *device, void *to, const void *from, size_t bytes) {
    DNN_TRY(wait_briefly_awake(device)); // The copy would wait too, but by spinning.
    CU(cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, gpu_enter(device)->stream));
    return wait_briefly_awake(device);
}

static dnn_status copy(dnn_device *device, void *to, const void *from, size_t bytes) {
    CU(cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu_enter(device)->stream));
    return DNN_OK;
}

static const dnn_primitive *choose(const dnn_device *device, const dnn_op *op) {
    if (op->kind == DNN_SWEEP) return &gpu_sweep;
    if (op->kind == DNN_GATHER) return &gpu_gather;
    if (op->kind == DNN_SORT) return &gpu_sort;
    if (op->kind == DNN_SCAN) return &gpu_scan;
    if (op->operands[0].dtype == DNN_F64) return NULL;
    switch (op->kind) {
    case DNN_MATMUL:
    case DNN_CONV:
    case DNN_CONV_DATA:
    case DNN_CONV_FILTER: return &gpu_product;
    case DNN_MATMUL_SUM: return gpu_can_sum_products(device, op) ? &gpu_product : NULL;
    case DNN_ATTENTION:
    case DNN_ATTENTION_GRAD: return gpu_can_attend(device, op) ? &gpu_product : NULL;
    case DNN_LRN:
    case DNN_LRN_GRAD: return &gpu_lrn;
    case DNN_BLEND: return &gpu_gather;
    case DNN_SCATTER: return &gpu_scatter;
    case DNN_RESAMPLE: return &gpu_resample;
    case DNN_UPDATE: return &gpu_update;
    default: return &gpu_pool;
    }
}

static dnn_status begin_recording(dnn_device *device) {
    CU(cuStreamBeginCapture(gpu_enter(device)->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    return DNN_OK;
}

// Without a place for the recording it is abandoned, and the message of what went wrong stays.
static dnn_status end_recording(dnn_device *device, void **recording) {
    CUgraph graph = NULL;
    CUresult result = cuStreamEndCapture(gpu_enter(device)->stream, &graph);
    if (recording && result == CUDA_SUCCESS)
        result = cuGraphInstantiateWithFlags((CUgraphExec *)recording, graph, 0);
    if (graph) cuGraphDestroy(graph);
    return recording ? gpu_check(result, "recording a graph") : DNN_OK;
}

// The host sleeps when it is a few replays ahead. With a full queue, the driver would spin.
static dnn_status replay(dnn_device *device, void *recording) {
    gpu_device *gpu = gpu_enter(device);
    CUevent event = gpu->replayed[gpu->replays++ % GPU_REPLAYS_AHEAD];
    CU_WAIT(cuEventSynchronize(event));
    CU(cuGraphLaunch(recording, gpu->stream));
    CU(cuEventRecord(event, gpu->stream));
    return DNN_OK;
}

static void drop_recording(dnn_device *device, void *recording) {
    gpu_enter(device);
    cuGraphExecDestroy(recording);
}

static dnn_status make_wait(const gpu_device *gpu, CUstream waiting, CUstream working) {
    CU(cuEventRecord(gpu->handover, working));
    CU(cuStreamWaitEvent(waiting, gpu->handover, 0));
    return DNN_OK;
}

static void swap_streams(dnn_device *device) {
    gpu_device *gpu = gpu_enter(device);
    CUstream former = gpu->stream;
    gpu->stream = gpu->other_stream;
    gpu->other_stream = former;
}

static dnn_status step_aside(dnn_device *device) {
    const gpu_device *gpu = gpu_enter(device);
    DNN_TRY(make_wait(gpu, gpu->other_stream, gpu->stream));
    swap_streams(device);
    return DNN_OK;
}

static dnn_status join(dnn_device *device) {
    const gpu_device *gpu = gpu_enter(device);
    return make_wait(gpu, gpu->stream, gpu->other_stream);
}

static dnn_status mark(dnn_device *device, int index) {
    gpu_device *gpu = gpu_enter(device);
    while (gpu->mark_count <= index) {
        CUevent *marks = realloc(gpu->marks, (size_t)(gpu->mark_count + 1) * sizeof(CUevent));
        if (!marks) return dnn_no_host_memory();
        gpu->marks = marks;
        CU(cuEventCreate(&marks[gpu->mark_count], CU_EVENT_DEFAULT));
        gpu->mark_count++;
    }
    CU(cuEventRecordWithFlags(gpu->marks[index], gpu->stream, CU_EVENT_RECORD_EXTERNAL));
    return DNN_OK;
}

static dnn_status between(dnn_device *device, int index, double *seconds) {
    const CUevent *marks = gpu_enter(device)->marks;
    float milliseconds;
    DNN_TRY(synchronize(device));
    CU(cuEventElapsedTime(&milliseconds, marks[index], marks[index + 1]));
    *seconds = milliseconds / 1000.0;
    return DNN_OK;
}

const dnn_backend gpu_backend = {
    .allocate = allocate,
    .free = release,
    .free_bytes = free_bytes,
    .upload = gpu_upload,
    .download = download,
    .copy = copy,
    .synchronize = synchronize,
    .staging = &gpu_staging,
    .link = &gpu_link,
    .choose = choose,
    .absorbs = gpu_absorbs,
    .select = gpu_select,
    .survey = gpu_survey,
    .compile = gpu_compile,
    .begin_recording = begin_recording,
    .end_recording = end_recording,
    .replay = replay,
    .drop_recording = drop_recording,
    .step_aside = step_aside,
    .step_back = swap_streams,
    .join = join,
    .mark = mark,
    .between = between,
};
