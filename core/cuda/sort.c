// Launches the sorts: kernels/sort.cu for rows that are short, or that selections can make short,
// and kernels/radix.cu for the others.
#include "cuda/gpu.h"

enum {
    SHARED_BYTES = 32 << 10,
    LEAST_HELD = 1024,
    MOST_PICKED = 16, // Up to so many places, picking is faster than sorting.
    MOST_SELECTED = GPU_SELECTED_SPAN / 4,
    MOST_PARTS = 256,    // Each block of a radix sort reads the counts of all parts of its row.
    LEAST_CUT = 1 << 20, // With fewer keys, finding the cutoff takes more launches than it repays.
};

typedef struct {
    enum { BY_NETWORK, BY_PICKING, BY_RADIX } method;
    int64_t key_bytes, entry_bytes, held, threads;
    int selections;
    bool is_cut;
    size_t cutoff_bytes, count_bytes, to_bytes, from_bytes; // the parts of the workspace
    gpu_sort_arguments sizes;
} sort_shape;

static int64_t selected_length(int64_t length, int64_t kept) {
    return length / GPU_SELECTED_SPAN * kept + dnn_min(length % GPU_SELECTED_SPAN, kept);
}

// Gives the length of the rows that the selections leave.
static int64_t shape_selections(sort_shape *self) {
    const int64_t kept = self->sizes.kept, row_bytes = self->sizes.rows * self->entry_bytes;
    const int64_t short_enough = kept <= MOST_PICKED ? 2048 : dnn_max(2 * kept, 512);
    int64_t length = self->sizes.length;
    for (; kept <= MOST_SELECTED && length > short_enough; self->selections++) {
        length = selected_length(length, kept);
        if (self->selections == 0) self->to_bytes = (size_t)(length * row_bytes);
        if (self->selections == 1) self->from_bytes = (size_t)(length * row_bytes);
    }
    return length;
}

// Shares rows of this length out among the blocks of radix.cu.
static gpu_sort_arguments in_parts(const gpu_device *gpu, gpu_sort_arguments sizes,
                                   int64_t length) {
    enum { TILE = GPU_RADIX * GPU_RADIX_EACH, BLOCKS_WANTED_EACH = 4, LEAST_TILES = 2 };
    int64_t wanted = (int64_t)gpu->processors * BLOCKS_WANTED_EACH / sizes.rows;
    wanted = dnn_clamp(wanted, 1, MOST_PARTS);
    sizes.length = length;
    sizes.span = TILE * dnn_max(dnn_ceil_div(length, wanted * TILE), LEAST_TILES);
    sizes.parts = dnn_ceil_div(length, sizes.span);
    return sizes;
}

static void shape_radix(const gpu_device *gpu, sort_shape *self) {
    const gpu_sort_arguments sizes = in_parts(gpu, self->sizes, self->sizes.length);
    self->method = BY_RADIX, self->threads = GPU_RADIX, self->sizes = sizes;
    // Finding the cutoff reads the keys once for each of their bytes and once more. That pays only
    // if it spares most of them several passes of the sort.
    const bool is_large = sizes.rows * sizes.length >= LEAST_CUT;
    self->is_cut = is_large && self->key_bytes > 1 && sizes.kept <= sizes.length / 4;
    const int64_t sorted = self->is_cut ? sizes.kept : sizes.length;
    const size_t bytes = (size_t)(sizes.rows * sorted * self->entry_bytes);
    if (self->key_bytes > 1) self->to_bytes = bytes;
    if (self->key_bytes > 2 || self->is_cut) self->from_bytes = bytes;
    const size_t blocks = (size_t)(sizes.rows * sizes.parts);
    const size_t table_bytes = blocks * GPU_RADIX * sizeof(int);
    if (sizes.parts > 1) self->count_bytes = table_bytes;
    if (!self->is_cut) return;
    // A search for the cutoff reads one pass's counts while it writes the next one's. The sort
    // that follows has less than twice its blocks.
    self->count_bytes = 2 * table_bytes;
    self->cutoff_bytes = (size_t)dnn_round_up((int64_t)(blocks * sizeof(gpu_cutoff)), 256);
}

static sort_shape shape_of(const gpu_device *gpu, const dnn_op *op) {
    const int64_t *keys = op->operands[0].shape, kept = op->operands[1].shape[1];
    const int64_t key_bytes = dnn_dtype_bytes(op->operands[0].dtype, 1);
    sort_shape self = {.key_bytes = key_bytes,
                       .entry_bytes = key_bytes == 8 ? 16 : 8,
                       .sizes = {.rows = keys[0] * keys[2], .length = keys[1], .kept = kept}};
    if (key_bytes == 2 && keys[1] < UINT16_MAX) self.entry_bytes = 4;
    const int64_t span = self.sizes.span = dnn_ceil_power(shape_selections(&self));
    // A network's work for each entry grows with the row, and that of a radix sort with the keys.
    if (span > 2048 && (key_bytes < 4 || span * self.entry_bytes > SHARED_BYTES)) {
        shape_radix(gpu, &self);
    } else if (kept <= MOST_PICKED && span >= 256) {
        self.method = BY_PICKING, self.held = span, self.threads = dnn_max(span / 16, 32);
    } else {
        self.method = BY_NETWORK, self.held = dnn_max(span, LEAST_HELD);
        self.threads = self.held / 8;
    }
    return self;
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_op *op = &step->op;
    const sort_shape shape = shape_of(gpu, op);
    step->workspace = shape.cutoff_bytes + shape.count_bytes + shape.to_bytes + shape.from_bytes;
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\ntypedef %s T;\n",
                 dnn_dtype_names[op->operands[0].dtype]);
    dnn_text_add(&source, "constexpr int ENTRY_BYTES = %d, IS_DESCENDING = %d;\n",
                 (int)shape.entry_bytes, op->is_reversed);
    dnn_text_add(&source, "constexpr i64 INNER = %lld;\n", (long long)op->operands[0].shape[2]);
    if (shape.method == BY_RADIX) {
        dnn_text_add(&source, "#define IS_CUT %d\n", shape.is_cut);
        return gpu_request(gpu, &source, "radix.cu", (gpu_module **)&step->plan);
    }
    dnn_text_add(&source, "constexpr int SPAN = %d, HELD = %d, THREADS = %d;\n",
                 (int)shape.sizes.span, (int)shape.held, (int)shape.threads);
    dnn_text_add(&source, "#define SELECTS %d\n", shape.selections > 0);
    return gpu_request(gpu, &source, "sort.cu", (gpu_module **)&step->plan);
}

static gpu_grid grid_of(int64_t blocks, int64_t threads) {
    return (gpu_grid){blocks, .threads = {(unsigned)threads, 1, 1}};
}

// Leaves the wanted entries where the first pass of the sort reads.
static dnn_status run_cut(gpu_device *gpu, const gpu_module *module, const sort_shape *shape,
                          gpu_sort_arguments pass) {
    const gpu_grid grid = grid_of(pass.rows * pass.parts, shape->threads);
    int *spare = pass.counts + pass.rows * pass.parts * GPU_RADIX;
    for (; pass.pass < shape->key_bytes; pass.pass++) {
        DNN_TRY(gpu_launch(gpu, module, "count_undecided", grid, &pass));
        pass.last_counts = pass.counts, pass.counts = spare, spare = pass.last_counts;
    }
    pass.to = pass.from;
    return gpu_launch(gpu, module, "keep_least", grid, &pass);
}

static dnn_status run_radix(gpu_device *gpu, const gpu_module *module, const sort_shape *shape,
                            gpu_sort_arguments pass) {
    if (shape->is_cut) {
        DNN_TRY(run_cut(gpu, module, shape, pass));
        pass = in_parts(gpu, pass, pass.kept);
    }
    const gpu_grid grid = grid_of(pass.rows * pass.parts, shape->threads);
    if (pass.parts == 1) return gpu_launch(gpu, module, "sort_whole", grid, &pass);
    for (; pass.pass < shape->key_bytes; pass.pass++) {
        DNN_TRY(gpu_launch(gpu, module, "count_parts", grid, &pass));
        DNN_TRY(gpu_launch(gpu, module, "move_parts", grid, &pass));
    }
    return DNN_OK;
}

// The first launch reads the keys, and each later one the entries that the one before has left.
static dnn_status run_short(gpu_device *gpu, const gpu_module *module, const sort_shape *shape,
                            gpu_sort_arguments pass) {
    void *spare = pass.from;
    pass.from = NULL;
    for (int i = 0; i < shape->selections; i++) {
        pass.parts = dnn_ceil_div(pass.length, GPU_SELECTED_SPAN);
        pass.next_length = selected_length(pass.length, pass.kept);
        DNN_TRY(gpu_launch(gpu, module, "select_least", grid_of(pass.rows * pass.parts, GPU_RADIX),
                           &pass));
        pass.from = pass.to, pass.to = spare, spare = pass.from;
        pass.length = pass.next_length;
    }
    const gpu_grid grid = grid_of(dnn_ceil_div(pass.rows, shape->held / pass.span), shape->threads);
    return gpu_launch(gpu, module, shape->method == BY_PICKING ? "pick_least" : "sort_short", grid,
                      &pass);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_op *op = &step->op;
    const sort_shape shape = shape_of(gpu, op);
    gpu_sort_arguments pass = shape.sizes;
    pass.keys = dnn_tensor_data(&op->operands[0]), pass.places = dnn_tensor_data(&op->operands[1]);
    if (workspace) {
        pass.cutoffs = workspace, pass.counts = (int *)((char *)workspace + shape.cutoff_bytes);
        pass.to = (char *)pass.counts + shape.count_bytes;
        pass.from = (char *)pass.to + shape.to_bytes;
    }
    return (shape.method == BY_RADIX ? run_radix : run_short)(gpu, step->plan, &shape, pass);
}

const dnn_primitive gpu_sort = {.prepare = prepare, .run = run};
