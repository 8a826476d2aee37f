#include "cpu/cpu.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/threads.h"
#include "tensor/sweep.h"

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, VAST = 256 << 20 };

// What the kernel could hand out, its caches included. If it does not say, there is no limit.
static size_t free_bytes(dnn_device *device) {
    static const char label[] = "MemAvailable:";
    char text[256] = "";
    FILE *file = fopen("/proc/meminfo", "r");
    if (file) {
        text[fread(text, 1, sizeof text - 1, file)] = '\0';
        fclose(file);
    }
    const char *line = strstr(text, label);
    return line ? strtoull(line + strlen(label), NULL, 10) << 10 : (size_t)1 << 60;
}

// Linux would promise more than it has, and kill the process that then uses it.
static dnn_status allocate(dnn_device *device, size_t bytes, void **data) {
    if (bytes >= VAST && bytes > free_bytes(device)) return dnn_no_host_memory();
    bool huge = bytes >= (size_t)2 * HUGE_PAGE;
    if (posix_memalign(data, huge ? HUGE_PAGE : ALIGNMENT, bytes) != 0) return dnn_no_host_memory();
    if (huge) madvise(*data, bytes, MADV_HUGEPAGE);
    return DNN_OK;
}

static void release(dnn_device *device, void *data) { free(data); }

static dnn_status copy(dnn_device *device, void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return DNN_OK;
}

static dnn_status synchronize(dnn_device *device) { return DNN_OK; }

#ifdef DNN_ONEDNN
#define LIBRARY "oneDNN"
#define CONV_F32 dnn_onednn_conv
#define MATMUL_F32 dnn_onednn_matmul
#else
#define LIBRARY "without oneDNN"
#define CONV_F32 dnn_cpu_conv_f32
#define MATMUL_F32 dnn_cpu_matmul_f32
#endif

static const dnn_primitive *by_dtype(const dnn_op *op, const dnn_primitive *f32,
                                     const dnn_primitive *f64) {
    dnn_dtype dtype = op->operands[0].dtype;
    return dtype == DNN_F32 ? f32 : dtype == DNN_F64 ? f64 : NULL;
}

// For the gradient of a strided 1x1 filter with fewer channels than a vector holds, oneDNN writes
// past its scratchpad: https://github.com/uxlfoundation/oneDNN/issues/6035.
static const dnn_primitive *conv_f32(const dnn_op *op) {
    enum { WIDEST_VECTOR = 16 };
    const dnn_window *window = &op->window;
    bool is_unsafe = op->kind == DNN_CONV_FILTER && window->size[0] == 1 && window->size[1] == 1 &&
                     (window->stride[0] > 1 || window->stride[1] > 1) &&
                     dnn_conv_operands(op).w->shape[1] < WIDEST_VECTOR;
    return is_unsafe ? &dnn_cpu_conv_f32 : &CONV_F32;
}

static const dnn_primitive *choose(const dnn_device *device, const dnn_op *op) {
    switch (op->kind) {
    case DNN_SWEEP: return op->sweep->wide ? &dnn_cpu_sweep_f64 : &dnn_cpu_sweep_f32;
    case DNN_MATMUL: return by_dtype(op, &MATMUL_F32, &dnn_cpu_matmul_f64);
    case DNN_CONV:
    case DNN_CONV_DATA:
    case DNN_CONV_FILTER: return by_dtype(op, conv_f32(op), &dnn_cpu_conv_f64);
    case DNN_MATMUL_SUM:
    case DNN_ATTENTION:
    case DNN_ATTENTION_GRAD: return NULL;
    case DNN_LRN:
    case DNN_LRN_GRAD: return by_dtype(op, &dnn_cpu_lrn_f32, &dnn_cpu_lrn_f64);
    case DNN_GATHER: return &dnn_cpu_gather;
    case DNN_SCATTER: return by_dtype(op, &dnn_cpu_scatter_f32, &dnn_cpu_scatter_f64);
    case DNN_BLEND: return by_dtype(op, &dnn_cpu_blend_f32, &dnn_cpu_blend_f64);
    case DNN_SORT: return &dnn_cpu_sort;
    case DNN_SCAN: return &dnn_cpu_scan;
    case DNN_RESAMPLE: return &dnn_cpu_resample;
    case DNN_UPDATE: return &dnn_cpu_update;
    default: return by_dtype(op, &dnn_cpu_pool_f32, &dnn_cpu_pool_f64);
    }
}

dnn_status dnn_cpu_open(dnn_device **out) {
    static const dnn_backend backend = {
        .allocate = allocate,
        .free = release,
        .free_bytes = free_bytes,
        .upload = copy,
        .download = copy,
        .copy = copy,
        .synchronize = synchronize,
        .choose = choose,
    };
    static dnn_device device = {.backend = &backend, .is_host = true};
    int threads = dnn_thread_count();
    omp_set_num_threads(threads);
    snprintf(device.description, sizeof device.description, "CPU, %d thread%s, " LIBRARY, threads,
             threads == 1 ? "" : "s");
    *out = &device;
    return DNN_OK;
}
