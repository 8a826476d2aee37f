// What the parts of the CUDA backend share. Kernels are launched on `stream`.
#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <math.h>

#include "base/numbers.h"
#include "base/text.h"
#include "base/watchdog.h"
#include "cuda/kernels/arguments.h"
#include "tensor/backend.h"

enum { GPU_BLOCK = 256, GPU_REPLAYS_AHEAD = 8, GPU_MOST_THREADS = 32 };

// Things that take long to make, by a text that determines them. They last as long as the device.
typedef struct gpu_memo {
    struct gpu_memo *next;
    void *value;
    uint64_t hash;
    char key[];
} gpu_memo;

typedef struct {
    dnn_device base;
    bool dry; // there is no card: compile and check, but call no driver function
    int processors;
    int most_shared; // the bytes of shared memory that a block can ask for
    CUcontext context;
    CUstream stream;
    CUstream other_stream; // changes places with `stream` while work is set aside
    CUevent handover;
    CUstream side_stream;                // for uploads that overlap the work; made at first use
    struct gpu_upload_ring *upload_ring; // made at first use
    CUevent replayed[GPU_REPLAYS_AHEAD];
    unsigned replays;
    CUevent *marks;
    int mark_count;
    cudnnHandle_t cudnn[GPU_MOST_THREADS]; // one for each thread that lists; made at first use
    cublasLtHandle_t cublas;               // made at first use
    void *communicator;                    // NCCL's, once the device is linked
    gpu_memo *modules, *plans;
} gpu_device;

extern const dnn_backend gpu_backend, gpu_dry_backend;
extern const dnn_staging gpu_staging;
extern const dnn_link gpu_link;

// Makes the device's context current. Everything that the core calls begins with it.
gpu_device *gpu_enter(dnn_device *device);

// The caller may change or free its memory as soon as this returns.
dnn_status gpu_upload(dnn_device *device, void *to, const void *from, size_t bytes);

dnn_status gpu_check(CUresult result, const char *call);
#define CU(call) DNN_TRY(gpu_check(call, #call))

// For a call that waits for the card, which may in turn be waiting for another rank.
#define CU_WAIT(call) \
    do { \
        dnn_wait_begins(); \
        CUresult waited = (call); \
        dnn_wait_ends(); \
        DNN_TRY(gpu_check(waited, #call)); \
    } while (0)

// These fail with the cure if the driver, or a card of that capability, does not suit the build.
dnn_status gpu_start_driver(void);
dnn_status gpu_check_fit(int capability);
void gpu_read_versions(bool has_driver, dnn_gpu_versions *out);

// Finds the entry, or adds it with a NULL value.
dnn_status gpu_remember(gpu_memo **list, const char *key, gpu_memo **out);

// A module is the kernels of one source text. It can be launched after the next `gpu_compile`.
typedef gpu_memo gpu_module;

// A source with this line fails on the dry device if its registers spill, or if the compiler has to
// make its asynchronous products wait for each other.
#define GPU_NO_SPILLS "// It must not spill.\n"

// Completes `source`, the definitions that a file of kernels/ expects, and frees it.
dnn_status gpu_request(gpu_device *gpu, dnn_text *source, const char *file, gpu_module **out);
dnn_status gpu_compile(dnn_device *device);

// Does other work on this thread meanwhile. Modules which that requests are left for later.
typedef struct {
    dnn_status (*run)(gpu_device *gpu, void *context);
    void *context;
} gpu_errand;

dnn_status gpu_compile_during(gpu_device *gpu, const gpu_errand *errand);

typedef struct {
    int64_t blocks;
    unsigned threads[3];
    unsigned shared_bytes; // beyond what the kernel declares
} gpu_grid;

// One thread for each of `count` items.
static inline gpu_grid gpu_grid_for(int64_t count) {
    return (gpu_grid){dnn_ceil_div(count, GPU_BLOCK), .threads = {GPU_BLOCK, 1, 1}};
}

static inline gpu_arguments gpu_operands(const dnn_op *op, int64_t items) {
    gpu_arguments arguments = {.items = items};
    for (int i = 0; i < op->count; i++) arguments.data[i] = dnn_tensor_data(&op->operands[i]);
    return arguments;
}

// The multiplier is too large by less than 1, which changes no quotient of a number below 2^31.
static inline gpu_divisor gpu_divisor_of(int64_t value) {
    unsigned shift = 31;
    while ((int64_t)1 << (shift - 31) < value) shift++;
    int64_t multiplier = dnn_ceil_div((int64_t)1 << shift, value);
    return (gpu_divisor){(unsigned)value, (unsigned)multiplier, shift};
}

static inline gpu_plane gpu_plane_of(int64_t height, int64_t width) {
    return (gpu_plane){gpu_divisor_of(height), gpu_divisor_of(width)};
}

// How many channels of a dense image one aligned access of up to 16 bytes can cover.
static inline int gpu_channels_each(const dnn_tensor *images) {
    int64_t bits = images->shape[1] | 16 / dnn_dtype_bytes(images->dtype, 1);
    return (int)(bits & -bits);
}

// Every kernel takes one struct.
dnn_status gpu_launch(gpu_device *gpu, const gpu_module *module, const char *kernel, gpu_grid grid,
                      const void *arguments);

// How many blocks of a kernel the whole card runs at once.
dnn_status gpu_resident_blocks(gpu_device *gpu, const gpu_module *module, const char *kernel,
                               gpu_grid grid, int64_t *blocks);

// The embedded text of the kernels and the headers that they include.
extern const int gpu_source_count;
extern const char *const gpu_source_names[], *const gpu_source_texts[];
uint64_t gpu_source_hash(void);

// The backend's functions of these names, which search.c has.
bool gpu_absorbs(const dnn_device *device, const dnn_step *step);
dnn_status gpu_select(dnn_device *device, dnn_step *steps, int count);
dnn_status gpu_survey(dnn_device *device, dnn_step *step, dnn_survey *out);

bool gpu_can_attend(const dnn_device *device, const dnn_op *op);
bool gpu_can_sum_products(const dnn_device *device, const dnn_op *op);

extern const dnn_primitive gpu_sweep, gpu_product, gpu_pool, gpu_lrn, gpu_gather, gpu_scatter,
    gpu_sort, gpu_scan, gpu_resample, gpu_update;
