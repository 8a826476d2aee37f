// Launches kernels/sort.cu.
#include "cuda/gpu.h"

enum {
    SHARED_BYTES = 32 << 10,
    LEAST_HELD = 1024,
    MOST_PICKED = 16, // Up to so many places, picking is faster than sorting.
};

typedef struct {
    int64_t entry_bytes, span, held, threads;
    bool picks;
    gpu_sort_arguments first; // the sizes of the first kernel
} sort_shape;

static sort_shape shape_of(const dnn_op *op) {
    const int64_t *keys = op->operands[0].shape, wanted = op->operands[1].shape[1];
    const dnn_dtype dtype = op->operands[0].dtype;
    sort_shape self = {.entry_bytes = dtype == DNN_F64 ? 16 : 8};
    if ((dtype == DNN_F16 || dtype == DNN_BF16) && keys[1] < UINT16_MAX) self.entry_bytes = 4;
    self.span = dnn_min(dnn_floor_power(2 * keys[1] - 1), SHARED_BYTES / self.entry_bytes);
    // Where there are merges anyway, shorter runs keep more processors busy.
    if (self.span < keys[1]) self.span /= 2;
    self.picks = wanted <= MOST_PICKED && self.span >= 256;
    self.held = self.picks ? self.span : dnn_max(self.span, LEAST_HELD);
    self.threads = self.picks ? dnn_max(self.held / 16, 32) : self.held / 8;
    self.first = (gpu_sort_arguments){.rows = keys[0] * keys[2],
                                      .length = keys[1],
                                      .runs = dnn_ceil_div(keys[1], self.span),
                                      .kept = dnn_min(wanted, self.span)};
    return self;
}

static gpu_sort_arguments merged(gpu_sort_arguments sizes, int64_t wanted) {
    sizes.from_runs = sizes.runs, sizes.from_kept = sizes.kept;
    sizes.runs = dnn_ceil_div(sizes.runs, 2), sizes.kept = dnn_min(2 * sizes.kept, wanted);
    return sizes;
}

// Merges go back and forth between two halves of the workspace.
static dnn_status prepare(dnn_device *device, dnn_step *step) {
    const dnn_op *op = &step->op;
    sort_shape shape = shape_of(op);
    int64_t most = 0;
    for (gpu_sort_arguments pass = shape.first; pass.runs > 1;
         pass = merged(pass, op->operands[1].shape[1]))
        most = dnn_max(most, pass.rows * pass.runs * pass.kept);
    step->workspace = (size_t)(2 * most * shape.entry_bytes);
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\ntypedef %s T;\n",
                 dnn_dtype_names[op->operands[0].dtype]);
    dnn_text_add(&source, "constexpr int SPAN = %d, HELD = %d, THREADS = %d, IS_DESCENDING = %d;\n",
                 (int)shape.span, (int)shape.held, (int)shape.threads, op->is_reversed);
    dnn_text_add(&source, "constexpr int ENTRY_BYTES = %d, IS_ONE_RUN = %d;\n",
                 (int)shape.entry_bytes, shape.first.runs == 1);
    dnn_text_add(&source, "constexpr i64 INNER = %lld;\n", (long long)op->operands[0].shape[2]);
    return gpu_request(gpu_enter(device), &source, "sort.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_op *op = &step->op;
    sort_shape shape = shape_of(op);
    gpu_sort_arguments pass = shape.first;
    pass.keys = dnn_tensor_data(&op->operands[0]), pass.places = dnn_tensor_data(&op->operands[1]);
    pass.to = workspace, pass.from = (char *)workspace + step->workspace / 2;
    gpu_grid grid = {dnn_ceil_div(pass.rows * pass.runs, shape.held / shape.span),
                     .threads = {(unsigned)shape.threads, 1, 1}};
    DNN_TRY(gpu_launch(gpu, step->plan, shape.picks ? "pick_least" : "sort_runs", grid, &pass));
    while (pass.runs > 1) {
        void *written = pass.to;
        pass = merged(pass, op->operands[1].shape[1]);
        pass.to = pass.from, pass.from = written;
        grid = gpu_grid_for(pass.rows * pass.runs * dnn_ceil_div(pass.kept, GPU_MERGE_EACH));
        DNN_TRY(gpu_launch(gpu, step->plan, "merge", grid, &pass));
    }
    return DNN_OK;
}

const dnn_primitive gpu_sort = {.prepare = prepare, .run = run};
