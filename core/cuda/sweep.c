// Shares a sweep out among threads, and launches it. The grid fills the card once if it can,
// so there is no last, half-empty wave of blocks and there are few partial sums.
#include "cuda/sweep.h"

#include <stdlib.h>

enum {
    MOST_VECTORS_ACROSS = 16, // wider blocks would leave more partial sums
    MOST_WAVES = 4,
    MOST_BLOCKS_EACH = 8, // on one processor
    SMALL = 4096,         // elements up to which latency counts, not bandwidth
};

typedef struct {
    gpu_sweep_shape shape;
    gpu_module *module;
    gpu_grid grid;
    int64_t vectors, tiles, groups, group_blocks;
    int64_t most_splits, splits; // The second is 0 until the first run has asked the driver.
} sweep_plan;

// A kernel of its own for few elements is quicker, which a step that runs once does not repay.
static bool is_small(const dnn_op *op) {
    bool runs_often = op->wishes.tune || op->wishes.deterministic;
    return runs_often && dnn_tensor_count(op->operands) <= SMALL;
}

static int choose_width(const dnn_op *op, const dnn_walk *walk) {
    bool has_bits = false, has_narrow = false;
    for (int i = 0; i < op->count; i++) {
        has_bits |= op->operands[i].dtype == DNN_BIT;
        has_narrow |= dnn_dtype_bytes(op->operands[i].dtype, 1) < 4;
    }
    if (!has_bits && walk->rows == 1 && is_small(op)) return 1;
    int width = has_narrow ? 8 : 4;
    while (walk->lanes % width != 0) width /= 2;
    return width;
}

// A thread with a lane or two would load what belongs to a row, such as a softmax's sum, for every
// element. So long rows of such lanes become groups, within which that stays in registers.
static void make_groups_of_rows(const dnn_op *op, gpu_sweep_shape *shape) {
    enum { LONG = 2048 };
    dnn_walk *walk = &shape->walk;
    if (shape->width > 2 || walk->lanes < LONG || op->sweep->fold_count > 0) return;
    int gain = 0;
    for (int i = 0; i < op->count; i++)
        gain += (walk->stride[i].lane == 0) - (walk->stride[i].row == 0);
    if (walk->rows == 1 || gain <= 0) return;
    for (int i = 0; i < op->count; i++)
        walk->stride[i].outer[walk->outer_rank] = walk->stride[i].row;
    walk->outer_shape[walk->outer_rank++] = walk->rows;
    walk->kept_groups *= walk->rows, walk->rows = 1;
}

// With only one row, threads would have nothing to loop over. So the lanes are cut into rows.
static void fold_lanes_into_rows(const dnn_op *op, gpu_sweep_shape *shape) {
    dnn_walk *walk = &shape->walk;
    if (walk->rows > 1 || (op->sweep->fold_count > 0 && !walk->folds_lanes)) return;
    walk->rows = walk->lanes / shape->width;
    walk->lanes = shape->width;
    for (int i = 0; i < op->count; i++) walk->stride[i].row = walk->stride[i].lane * shape->width;
}

static dnn_status check_limits(const dnn_op *op, const sweep_plan *plan) {
    const int64_t limit = (int64_t)1 << 30;
    int64_t largest = dnn_max(plan->shape.walk.rows, plan->groups);
    for (int i = 0; i < op->count; i++) largest = dnn_max(largest, plan->shape.walk.stride[i].row);
    return largest <= limit ? DNN_OK
                            : dnn_fail("a tensor is too large for one sweep; work on slices of it");
}

static void shape_blocks(const gpu_device *gpu, const dnn_op *op, sweep_plan *plan) {
    const dnn_walk *walk = &plan->shape.walk;
    plan->vectors = walk->lanes / plan->shape.width;
    plan->groups = walk->kept_groups * walk->folded_groups;
    // With few rows, a block has to be wide to be full.
    int64_t down = dnn_min(dnn_ceil_power(walk->rows), GPU_BLOCK);
    // A row that cannot be cut at aligned places is cut less often.
    int64_t widest = MOST_VECTORS_ACROSS;
    if (plan->vectors % widest != 0) widest *= plan->shape.width < 4 ? 4 : 2;
    plan->tiles = dnn_ceil_div(plan->vectors, dnn_max(widest, GPU_BLOCK / down));
    int64_t across = dnn_ceil_div(plan->vectors, plan->tiles);
    down = dnn_min(down, GPU_BLOCK / across);
    // Where there are groups enough to fill the card, each thread is better off with more rows.
    int64_t plenty = (int64_t)gpu->processors * MOST_BLOCKS_EACH * GPU_BLOCK;
    while (down > 1 && down * across > 32 && walk->rows < 8 * down &&
           plan->groups * plan->vectors * down > plenty)
        down /= 2;
    int64_t deep = dnn_clamp(GPU_BLOCK / (across * down), 1, dnn_min(plan->groups, 64));
    plan->group_blocks = dnn_ceil_div(plan->groups, deep);
    plan->grid = (gpu_grid){0, .threads = {(unsigned)across, (unsigned)down, (unsigned)deep}};

    // A second launch to join partial sums costs about as much as a thread's next dozen rows.
    int64_t rows_each = dnn_ceil_div(walk->rows, down);
    bool is_short_fold = op->sweep->fold_count > 0 && rows_each <= 16;
    plan->most_splits = is_short_fold ? 1 : dnn_ceil_div(rows_each, is_small(op) ? 1 : 4);
    plan->shape.loops = !is_small(op);
}

// With lane folds, a power of two of threads holds a row in registers. Fewer threads join their
// totals sooner, and wider vectors move faster, but idle lanes cost most.
static void share_row(const dnn_op *op, gpu_sweep_shape *shape) {
    enum { MOST_LANES_EACH = 12 };
    const int64_t lanes = shape->walk.lanes;
    int widest = shape->width, narrowest = (int)dnn_min(widest, 4);
    for (int i = 0; i < op->count; i++)
        if (op->operands[i].dtype == DNN_BIT) narrowest = widest;
    double least = INFINITY;
    for (int width = widest; width >= narrowest; width /= 2) {
        for (int across = 1; across <= GPU_BLOCK; across *= 2) {
            int64_t chunks = dnn_ceil_div(lanes, (int64_t)across * width);
            double cost = (double)(across * (chunks * width + 2));
            if ((chunks * width > MOST_LANES_EACH && across < GPU_BLOCK) || cost >= least) continue;
            least = cost;
            shape->width = width, shape->across = across, shape->chunks = (int)chunks;
        }
    }
}

static void shape_row_blocks(const dnn_op *op, sweep_plan *plan) {
    const dnn_walk *walk = &plan->shape.walk;
    share_row(op, &plan->shape);
    int across = plan->shape.across;
    int64_t down =
        dnn_clamp(dnn_ceil_power(walk->rows), dnn_ceil_div(32, across), GPU_BLOCK / across);
    plan->vectors = walk->lanes / plan->shape.width;
    plan->tiles = 1;
    plan->group_blocks = plan->groups = walk->kept_groups * walk->folded_groups;
    plan->grid = (gpu_grid){0, .threads = {(unsigned)across, (unsigned)down, 1}};
    plan->most_splits = dnn_ceil_div(walk->rows, op->sweep->fold_count > 0 ? 4 * down : down);
}

// Where one wave would leave much of the card idle, a few waves of shorter blocks do better.
static int64_t count_splits(const sweep_plan *plan, int64_t resident_blocks) {
    int64_t each = plan->tiles * plan->group_blocks, best = 1;
    double least = INFINITY;
    for (int waves = 1; waves <= MOST_WAVES; waves++) {
        int64_t splits = dnn_clamp(waves * resident_blocks / each, 1, plan->most_splits);
        double time = (double)dnn_ceil_div(splits * each, resident_blocks) / (double)splits;
        if (time < 0.85 * least) least = time, best = splits;
    }
    return best;
}

static int64_t count_parts(const sweep_plan *plan, int64_t splits) {
    const dnn_walk *walk = &plan->shape.walk;
    return walk->folded_groups * splits * (walk->folds_lanes ? plan->vectors : 1);
}

static int64_t result_lanes(const dnn_walk *walk) { return walk->folds_lanes ? 1 : walk->lanes; }

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_op *op = &step->op;
    sweep_plan *plan = step->plan = calloc(1, sizeof *plan);
    if (!plan) return dnn_no_host_memory();
    const dnn_walk *walk = &plan->shape.walk;
    dnn_walk_plan(op, &plan->shape.walk);
    plan->shape.width = choose_width(op, walk);
    if (dnn_has_lane_folds(op->sweep)) {
        shape_row_blocks(op, plan);
    } else {
        make_groups_of_rows(op, &plan->shape);
        fold_lanes_into_rows(op, &plan->shape);
        shape_blocks(gpu, op, plan);
    }
    DNN_TRY(check_limits(op, plan));
    step->can_reverse = true;

    int64_t most_blocks = (int64_t)gpu->processors * MOST_BLOCKS_EACH;
    plan->most_splits =
        dnn_clamp(most_blocks * 2 / (plan->tiles * plan->group_blocks), 1, plan->most_splits);
    int64_t parts = count_parts(plan, plan->most_splits);
    int64_t partials = op->sweep->fold_count * walk->kept_groups * parts * result_lanes(walk);
    if (parts > 1)
        step->workspace = (size_t)dnn_dtype_bytes(op->sweep->wide ? DNN_F64 : DNN_F32, partials);

    dnn_text source = {0};
    gpu_sweep_source(op, &plan->shape, &source);
    return gpu_request(gpu, &source, plan->shape.chunks ? "rows.cu" : "sweep.cu", &plan->module);
}

// One field of the kernel's Arguments.
typedef union {
    int64_t integer;
    void *pointer;
    float narrow;
    double wide;
} word;

enum {
    MOST_WORDS = 9 + DNN_MAX_RANK + DNN_MAX_OPERANDS * (4 + DNN_MAX_RANK) + DNN_MAX_INSTRUCTIONS
};

static word *write_operand(const dnn_step *step, const dnn_walk *walk, int index, word *out) {
    const struct dnn_strides *stride = &walk->stride[index];
    bool reverse = step->is_reversed;
    out++->pointer = dnn_tensor_data(&step->op.operands[index]);
    out++->integer = reverse ? (walk->rows - 1) * stride->row : 0;
    out++->integer = reverse ? -stride->row : stride->row;
    out++->integer = stride->lane;
    for (int dim = 0; dim < gpu_sweep_outer(walk); dim++) out++->integer = stride->outer[dim];
    return out;
}

static void write_arguments(const dnn_step *step, const sweep_plan *plan, int64_t splits,
                            void *partials, word *out) {
    const dnn_op *op = &step->op;
    const dnn_walk *walk = &plan->shape.walk;
    const int64_t sizes[] = {walk->rows,
                             plan->vectors,
                             plan->tiles,
                             splits,
                             plan->groups,
                             walk->folded_groups,
                             count_parts(plan, splits)};
    for (int i = 0; i < DNN_COUNT(sizes); i++) out++->integer = sizes[i];
    out++->pointer = partials;
    for (int dim = 0; dim < gpu_sweep_outer(walk); dim++) out++->integer = walk->outer_shape[dim];
    for (int i = 0; i < op->count; i++) out = write_operand(step, walk, i, out);
    for (int i = 0; i < op->sweep->instruction_count; i++) {
        const dnn_instruction *instruction = &op->sweep->instructions[i];
        if (instruction->opcode != DNN_CONSTANT) continue;
        if (op->sweep->wide) out++->wide = instruction->constant;
        else out++->narrow = (float)instruction->constant;
    }
}

static gpu_grid finishing_grid(const dnn_walk *walk, int64_t parts) {
    int64_t down = dnn_min(dnn_floor_power(parts), GPU_BLOCK / dnn_min(result_lanes(walk), 8));
    down = dnn_floor_power(down);
    int64_t across = dnn_min(result_lanes(walk), GPU_BLOCK / down);
    return (gpu_grid){walk->kept_groups * dnn_ceil_div(result_lanes(walk), across),
                      .threads = {(unsigned)across, (unsigned)down, 1}};
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    sweep_plan *plan = step->plan;
    gpu_grid grid = plan->grid;
    if (plan->splits == 0) {
        int64_t resident;
        DNN_TRY(gpu_resident_blocks(gpu, plan->module, "sweep", grid, &resident));
        plan->splits = count_splits(plan, resident);
    }
    int64_t splits = plan->splits, parts = count_parts(plan, splits);
    grid.blocks = plan->tiles * splits * plan->group_blocks;
    word arguments[MOST_WORDS] = {0};
    write_arguments(step, plan, splits, workspace, arguments);
    DNN_TRY(gpu_launch(gpu, plan->module, "sweep", grid, arguments));
    if (step->op.sweep->fold_count == 0 || parts == 1) return DNN_OK;
    return gpu_launch(gpu, plan->module, "finish", finishing_grid(&plan->shape.walk, parts),
                      arguments);
}

const dnn_primitive gpu_sweep = {.prepare = prepare, .run = run, .release = free};
