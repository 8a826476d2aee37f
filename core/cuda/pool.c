// Launches kernels/pool.cu.
#include "cuda/gpu.h"

static int64_t count_items(const dnn_pool_roles *t) {
    const dnn_tensor *written = t->is_backward ? t->x : t->y;
    return dnn_tensor_count(written) / gpu_channels_each(written);
}

// The threads that share a window: as many as fill the card, while each has some taps left.
static int count_shares(const gpu_device *gpu, const dnn_op *op) {
    enum { LEAST_TAPS = 8, THREADS_WANTED_EACH = 1024 };
    const dnn_pool_roles t = dnn_pool_operands(op);
    if (t.is_backward) return 1;
    const int64_t taps = (int64_t)op->window.size[0] * op->window.size[1];
    const int64_t wanted = (int64_t)gpu->processors * THREADS_WANTED_EACH / count_items(&t);
    return (int)dnn_floor_power(dnn_clamp(dnn_min(wanted, taps / LEAST_TAPS), 1, GPU_BLOCK));
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    static const char *const names[] = {
        [DNN_MAX_POOL] = "max_pool",
        [DNN_MAX_POOL_GRAD] = "max_pool_grad",
        [DNN_AVG_POOL] = "avg_pool",
        [DNN_AVG_POOL_GRAD] = "avg_pool_grad",
    };
    const dnn_op *op = &step->op;
    const dnn_window *window = &op->window;
    const dnn_pool_roles t = dnn_pool_operands(op);
    const dnn_tensor *x = t.x, *y = t.y;
    const int64_t elements = dnn_max(dnn_tensor_count(x), dnn_tensor_count(y));
    if (elements / x->shape[0] > INT32_MAX) return dnn_fail("an image is too large to pool");
    dnn_dtype index = t.places ? t.places->dtype : DNN_U8;
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\n#define POOL %s\n", names[op->kind]);
    dnn_text_add(&source, "typedef %s T;\ntypedef %s Index;\n", dnn_dtype_names[x->dtype],
                 dnn_dtype_names[index]);
    dnn_text_add(&source, "typedef %s Offset;\n", elements > INT32_MAX ? "i64" : "unsigned");
    dnn_text_add(&source, "constexpr int C = %d, V = %d, COUNT_PAD = %d;\n", (int)x->shape[1],
                 gpu_channels_each(x), window->count_pad);
    dnn_text_add(&source, "constexpr bool HAS_VECTORS = %d;\n", t.signs || t.slope);
    const int shares = count_shares(gpu_enter(device), op);
    dnn_text_add(&source, "constexpr int SHARES = %d, ITEMS = %d;\n", shares, GPU_BLOCK / shares);
    for (int i = 0; i < 2; i++) {
        char axis = "YX"[i];
        dnn_text_add(&source, "constexpr int SIZE_%c = %d, STRIDE_%c = %d, ", axis, window->size[i],
                     axis, window->stride[i]);
        dnn_text_add(&source, "BEFORE_%c = %d, AFTER_%c = %d;\n", axis, window->pad_before[i], axis,
                     window->pad_after[i]);
    }
    return gpu_request(gpu_enter(device), &source, "pool.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    const dnn_pool_roles t = dnn_pool_operands(op);
    gpu_device *gpu = gpu_enter(device);
    const int64_t items = count_items(&t);
    const unsigned shares = (unsigned)count_shares(gpu, op), across = GPU_BLOCK / shares;
    const gpu_grid grid = {dnn_ceil_div(items, across), .threads = {across, shares, 1}};
    gpu_pool_arguments arguments = {gpu_operands(op, items),
                                    gpu_plane_of(t.x->shape[2], t.x->shape[3]),
                                    gpu_plane_of(t.y->shape[2], t.y->shape[3])};
    return gpu_launch(gpu, step->plan, "pool", grid, &arguments);
}

const dnn_primitive gpu_pool = {.prepare = prepare, .run = run};
