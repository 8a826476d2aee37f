// Chooses among a library's kernels by timing them on the op's own operands. They run inside a
// graph, as they will later, so that the host's launch time does not hide the small ones.
#include <inttypes.h>
#include <stdlib.h>

#include "base/cache.h"
#include "cuda/gpu.h"

enum { REPEATS = 3 };

static void describe_op(const dnn_op *op, dnn_text *key) {
    const dnn_window *window = &op->window;
    dnn_text_add(key, "op %d tf32 %d tune %d groups %d", op->kind, op->tf32, op->tune,
                 window->groups);
    dnn_text_add(key, " workspace %zu deterministic %d", op->most_workspace, op->deterministic);
    if (op->has_relu) dnn_text_add(key, " relu");
    for (int i = 0; i < 2; i++)
        dnn_text_add(key, " window %d %d %d %d", window->stride[i], window->dilation[i],
                     window->pad_before[i], window->pad_after[i]);
    for (int i = 0; i < op->count; i++) {
        const dnn_tensor *tensor = &op->operands[i];
        dnn_text_add(key, " %s+%d", dnn_dtype_names[tensor->dtype], (int)(tensor->offset % 256));
        for (int dim = 0; dim < tensor->rank; dim++)
            dnn_text_add(key, " %" PRId64 ":%" PRId64, tensor->shape[dim], tensor->stride[dim]);
    }
}

dnn_status gpu_prepare_chosen(dnn_device *device, dnn_step *step, size_t bytes,
                              gpu_make_plan *make) {
    gpu_device *gpu = gpu_enter(device);
    gpu_memo *memo = NULL;
    dnn_text key = {0};
    describe_op(&step->op, &key);
    dnn_status status =
        key.failed ? dnn_no_host_memory() : gpu_remember(&gpu->plans, key.chars, &memo);
    dnn_text_free(&key);
    DNN_TRY(status);
    if (!memo->value) {
        gpu_candidates *fresh = calloc(1, bytes);
        status = fresh ? make(gpu, &step->op, memo->key, fresh) : dnn_no_host_memory();
        if (status != DNN_OK) {
            free(fresh);
            return status;
        }
        memo->value = fresh;
    }
    const gpu_candidates *plan = step->plan = memo->value;
    step->workspace = plan->workspace[plan->chosen];
    step->has_absorbed = plan->have_absorbed;
    return DNN_OK;
}

dnn_status gpu_run_chosen(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    const gpu_candidates *candidates = step->plan;
    return gpu->dry ? DNN_OK
                    : candidates->run(gpu, &step->op, candidates, candidates->chosen, workspace);
}

typedef struct {
    gpu_device *gpu;
    const dnn_op *op;
    const gpu_candidates *candidates;
    CUevent start, end;
    void *recording;
    bool is_partial; // some candidate did not fit in memory
} contest;

static dnn_status record(contest *trial, int index) {
    dnn_device *device = &trial->gpu->base;
    DNN_TRY(dnn_reserve_workspace(device, trial->candidates->workspace[index]));
    void *workspace = device->workspace->data;
    // The first launch loads the kernel.
    DNN_TRY(trial->candidates->run(trial->gpu, trial->op, trial->candidates, index, workspace));
    DNN_TRY(gpu_backend.begin_recording(device));
    dnn_status status = DNN_OK;
    for (int i = 0; i < REPEATS && status == DNN_OK; i++)
        status = trial->candidates->run(trial->gpu, trial->op, trial->candidates, index, workspace);
    DNN_TRY(gpu_backend.end_recording(device, status == DNN_OK ? &trial->recording : NULL));
    return status;
}

static dnn_status measure(const contest *trial, float *milliseconds) {
    CUstream stream = trial->gpu->stream;
    CU(cuGraphLaunch(trial->recording,
                     stream)); // keeps the card busy until the timed one is queued
    CU(cuEventRecord(trial->start, stream));
    CU(cuGraphLaunch(trial->recording, stream));
    CU(cuEventRecord(trial->end, stream));
    CU(cuEventSynchronize(trial->end));
    CU(cuEventElapsedTime(milliseconds, trial->start, trial->end));
    return DNN_OK;
}

// One that fails, or whose workspace does not fit, is passed over. A later one has to be clearly
// faster, so that noise does not decide.
static dnn_status find_fastest(contest *trial, int *fastest) {
    CU(cuEventCreate(&trial->start, CU_EVENT_BLOCKING_SYNC));
    CU(cuEventCreate(&trial->end, CU_EVENT_BLOCKING_SYNC));
    float best = INFINITY;
    dnn_status status = DNN_OK;
    for (int i = 0; i < trial->candidates->count; i++) {
        float milliseconds = INFINITY;
        status = record(trial, i);
        if (status == DNN_OK) status = measure(trial, &milliseconds);
        trial->is_partial |= status == DNN_NO_MEMORY;
        if (milliseconds < 0.99f * best) {
            best = milliseconds;
            *fastest = i;
        }
        if (trial->recording) gpu_backend.drop_recording(&trial->gpu->base, trial->recording);
        trial->recording = NULL;
    }
    return best < INFINITY ? DNN_OK : status;
}

static dnn_status time_and_keep(gpu_device *gpu, const dnn_op *op, const char *key,
                                gpu_candidates *candidates) {
    contest trial = {.gpu = gpu, .op = op, .candidates = candidates};
    dnn_status status = find_fastest(&trial, &candidates->chosen);
    if (trial.start) cuEventDestroy(trial.start);
    if (trial.end) cuEventDestroy(trial.end);
    if (status == DNN_OK && !trial.is_partial)
        dnn_cache_write(key, &candidates->chosen, sizeof candidates->chosen);
    return status;
}

static bool recall(const char *key, gpu_candidates *candidates) {
    size_t bytes;
    int *chosen = dnn_cache_read(key, &bytes);
    bool is_known =
        chosen && bytes == sizeof *chosen && *chosen >= 0 && *chosen < candidates->count;
    if (is_known) candidates->chosen = *chosen;
    free(chosen);
    return is_known;
}

dnn_status gpu_tune(gpu_device *gpu, const dnn_op *op, const char *key,
                    gpu_candidates *candidates) {
    if (!op->tune || candidates->count < 2) return DNN_OK;
    const char *card = gpu->base.description;
    dnn_text full = {0};
    dnn_text_add(&full, "%.*s, cuDNN %zu, cuBLASLt %zu, %d candidates: %s", (int)strcspn(card, ","),
                 card, cudnnGetVersion(), cublasLtGetVersion(), candidates->count, key);
    dnn_status status = full.failed ? dnn_no_host_memory()
                        : recall(full.chars, candidates)
                            ? DNN_OK
                            : time_and_keep(gpu, op, full.chars, candidates);
    dnn_text_free(&full);
    return status;
}
