// How long a candidate takes, and how long it should take. It runs on the step's own operands and
// inside a graph, as it will later, so that the host's launch time does not hide the small ones.
#include "cuda/family.h"

enum { REPEATS = 3, PLAIN_CORES = 128, KILOHERTZ = 1000 };

// From so many seconds on, one run tells enough. Some kernels take a hundred times their floor.
static const double LONG = 1.5e-3;

typedef struct {
    gpu_device *gpu;
    dnn_step step;
    void *workspace, *recording;
    CUevent start, end;
} trial;

static dnn_status run_directly(const trial *self) {
    return dnn_step_run(&self->gpu->base, &self->step, self->workspace);
}

static dnn_status replay(const trial *self) {
    CU(cuGraphLaunch(self->recording, self->gpu->stream));
    return DNN_OK;
}

static dnn_status record(trial *self) {
    dnn_device *device = &self->gpu->base;
    DNN_TRY(gpu_backend.begin_recording(device));
    dnn_status status = DNN_OK;
    for (int i = 0; i < REPEATS && status == DNN_OK; i++) status = run_directly(self);
    DNN_TRY(gpu_backend.end_recording(device, status == DNN_OK ? &self->recording : NULL));
    return status;
}

// The first launch loads the kernels, and keeps the card busy until the timed one is queued.
static dnn_status time_second(const trial *self, dnn_status (*launch)(const trial *),
                              double *seconds) {
    float milliseconds;
    DNN_TRY(launch(self));
    CU(cuEventRecord(self->start, self->gpu->stream));
    DNN_TRY(launch(self));
    CU(cuEventRecord(self->end, self->gpu->stream));
    CU(cuEventSynchronize(self->end));
    CU(cuEventElapsedTime(&milliseconds, self->start, self->end));
    *seconds = milliseconds / 1e3;
    return DNN_OK;
}

static dnn_status measure(trial *self, double *seconds) {
    CU(cuEventCreate(&self->start, CU_EVENT_BLOCKING_SYNC));
    CU(cuEventCreate(&self->end, CU_EVENT_BLOCKING_SYNC));
    DNN_TRY(time_second(self, run_directly, seconds));
    if (*seconds > LONG) return DNN_OK;
    DNN_TRY(record(self));
    DNN_TRY(time_second(self, replay, seconds));
    *seconds /= REPEATS;
    return DNN_OK;
}

// A large workspace is only borrowed, so that a candidate that loses costs no memory afterwards.
dnn_status gpu_time(gpu_device *gpu, const dnn_step *step, const gpu_candidate *candidate,
                    double *seconds) {
    dnn_device *device = &gpu->base;
    trial self = {.gpu = gpu, .step = *step};
    gpu_adopt(&self.step, candidate);
    size_t bytes = dnn_step_workspace(&self.step);
    bool is_borrowed = bytes > step->op.wishes.workspace;
    if (is_borrowed) {
        DNN_TRY(gpu_backend.allocate(device, bytes, &self.workspace));
    } else {
        DNN_TRY(dnn_reserve_workspace(device, bytes));
        self.workspace = device->workspace->data;
    }
    dnn_status status = measure(&self, seconds);
    if (self.recording) gpu_backend.drop_recording(device, self.recording);
    if (self.start) cuEventDestroy(self.start);
    if (self.end) cuEventDestroy(self.end);
    if (is_borrowed) gpu_backend.free(device, self.workspace);
    return status;
}

static double attribute(CUdevice_attribute name) {
    CUdevice card = 0;
    int value = 0;
    cuCtxGetDevice(&card);
    cuDeviceGetAttribute(&value, name, card);
    return value;
}

// The elements that a tensor has in memory, without those that a broadcast repeats.
static double distinct_bytes(const dnn_tensor *tensor) {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->rank; dim++)
        if (tensor->stride[dim] != 0) count *= tensor->shape[dim];
    return (double)dnn_dtype_bytes(tensor->dtype, count);
}

static double bytes_moved(const dnn_step *step) {
    double bytes = 0;
    for (int i = DNN_MOST_ATTACHED; i < step->op.count; i++)
        bytes += distinct_bytes(&step->op.operands[i]);
    for (int i = 0; i < DNN_MOST_ATTACHED; i++) {
        const dnn_step *sweep = step->attached[i];
        if (!sweep || sweep->is_kept || i == DNN_EPILOGUE)
            bytes += distinct_bytes(&step->op.operands[i]);
        for (int k = 0; sweep && k < sweep->op.count; k++)
            if (k != sweep->link) bytes += distinct_bytes(&sweep->op.operands[k]);
    }
    return bytes;
}

static double multiplications(const dnn_op *op) {
    if (dnn_is_attention(op)) {
        dnn_attention_roles t = dnn_attention_operands(op);
        return (t.dy ? 5 : 2) * (double)dnn_tensor_count(t.y) * (double)t.tokens;
    }
    if (!dnn_is_conv(op)) {
        int64_t second_depth = op->kind == DNN_MATMUL_SUM ? op->operands[3].shape[2] : 0;
        return (double)dnn_tensor_count(&op->operands[2]) *
               (double)(op->operands[0].shape[2] + second_depth);
    }
    dnn_conv_roles t = dnn_conv_operands(op);
    return (double)dnn_tensor_count(t.y) * (double)dnn_tensor_count(t.w) / (double)t.w->shape[0];
}

// That one processor starts in a clock. Only the cards for data centres have large tensor cores.
static double multiplications_each_clock(const gpu_device *gpu, const dnn_op *op) {
    int capability = gpu->base.capability;
    bool is_f32 = op->operands[0].dtype == DNN_F32;
    bool is_narrow = dnn_is_conv(op) && dnn_conv_operands(op).w->shape[1] < 4;
    if (is_narrow || (is_f32 && !op->tf32) || capability < 70) return PLAIN_CORES;
    double in_16_bits = capability == 90 || capability == 100 ? 2048
                        : capability == 80                    ? 1024
                                                              : 256;
    return is_f32 ? in_16_bits / 2 : in_16_bits;
}

static double clocks_each_second(const gpu_device *gpu) {
    return KILOHERTZ * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * gpu->processors;
}

double gpu_floor_of_plain_cores(const gpu_device *gpu, const dnn_step *step) {
    return multiplications(&step->op) / (PLAIN_CORES * clocks_each_second(gpu));
}

double gpu_floor(const gpu_device *gpu, const dnn_step *step) {
    const double reachable_bandwidth = 0.85, reachable_rate = 0.7;
    double bandwidth = 2 * KILOHERTZ * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                       attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
    double rate = clocks_each_second(gpu) * multiplications_each_clock(gpu, &step->op);
    return fmax(bytes_moved(step) / (reachable_bandwidth * bandwidth),
                multiplications(&step->op) / (reachable_rate * rate));
}
