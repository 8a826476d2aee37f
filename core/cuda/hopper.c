// The family of kernels/hopper.cu: matrix products, dense convolutions and their data gradients in
// 16 bits, with their attached sweeps, on the H100 and the H200.
#include <stdlib.h>

#include "cuda/family.h"
#include "cuda/hopper_tiles.h"
#include "cuda/matrices.h"

enum { MOST_READ_BYTES = 68 };

// The two operands of a product.
typedef struct {
    gpu_tiles tiles;
    gpu_extent filters;
    bool is_transposed; // the filters lie depth by columns
} factors;

typedef struct {
    gpu_module *module;
    factors main, added;
    int columns_each, ahead, shared_bytes;
    gpu_attached_needs prologue, epilogue;
    gpu_hopper_arguments arguments; // all but the addresses
} hopper_plan;

static int width_of(const hopper_plan *plan) { return plan->columns_each > 64 ? 128 : 64; }

static int filter_bytes(const hopper_plan *plan) {
    return (plan->main.is_transposed ? width_of(plan) : plan->columns_each) * GPU_PANEL_ROW_BYTES;
}

static bool describe_product(const dnn_tensor *a, const dnn_tensor *b, factors *out) {
    gpu_tiles of_b;
    bool fits = gpu_tile_matrix(b, &of_b);
    out->filters = gpu_stack_of(of_b.input.size[0], 1, of_b.input.size[1], of_b.input.pitch[0]);
    out->is_transposed = !dnn_is_transposed(b);
    return gpu_tile_matrix(a, &out->tiles) && !dnn_is_transposed(a) && fits;
}

// A data gradient of stride 1 is a convolution of dy with the filters turned round.
static bool describe_convolution(const dnn_op *op, factors *out) {
    const dnn_tensor *t = op->operands;
    const int64_t *w = t[1].shape;
    out->filters = gpu_stack_of(w[1], w[2] * w[3], w[0], w[1]);
    out->is_transposed = op->kind == DNN_CONV_DATA;
    return gpu_tile_images(&t[0], &t[2], &op->window, out->is_transposed, &out->tiles);
}

static bool describe(const dnn_op *op, hopper_plan *plan) {
    const dnn_tensor *all = op->operands;
    gpu_matrices t = {all[0], all[1], all[2]};
    if (op->kind == DNN_MATMUL_SUM && !describe_product(&all[3], &all[4], &plan->added))
        return false;
    if (op->kind != DNN_MATMUL_SUM && !gpu_as_product(op, &t))
        return describe_convolution(op, &plan->main);
    return describe_product(&t.a, &t.b, &plan->main) && !dnn_is_transposed(&t.c) &&
           dnn_leading_stride(&t.c) == t.c.shape[2] &&
           (op->kind != DNN_MATMUL_SUM || plan->added.is_transposed == plan->main.is_transposed);
}

// Where there is little to multiply, a block with few columns takes as long as a full one.
static int choose_columns(const gpu_hopper_arguments *arguments) {
    const int64_t columns = arguments->columns;
    if (columns <= 64) return columns <= 32 ? 32 : 64;
    bool is_wasteful = 8 * dnn_round_up(columns, 128) > 9 * dnn_round_up(columns, 64);
    return is_wasteful && (int64_t)arguments->depth * arguments->taps <= 256 ? 64 : 128;
}

static void share_out(const gpu_device *gpu, hopper_plan *plan) {
    const factors *main = &plan->main;
    gpu_hopper_arguments *arguments = &plan->arguments;
    *arguments = (gpu_hopper_arguments){
        .tile = main->tiles.arguments,
        .columns = (int)main->filters.size[main->is_transposed ? 0 : 2],
        .depth = (int)main->tiles.input.size[0],
        .slabs = (int)dnn_ceil_div(main->tiles.input.size[0], 64),
        .added_slabs = (int)dnn_ceil_div(plan->added.tiles.input.size[0], 64),
        .taps = (int)main->filters.size[1],
        .tiles = main->tiles.count,
        .images = (int)plan->epilogue.images,
        .image_rows = (int)(main->tiles.arguments.rows / plan->epilogue.images),
    };
    plan->columns_each = choose_columns(arguments);
    arguments->channels =
        plan->epilogue.channels ? (int)plan->epilogue.channels : arguments->columns;
    arguments->across = (int)dnn_ceil_div(arguments->columns, width_of(plan));
    arguments->parts = (int)dnn_clamp(gpu->processors / arguments->across, 1, arguments->tiles);
}

// A prologue runs again for each block across, at about the memory's speed. It pays where nine taps
// share its result, or where the kernel would wait about as long for memory anyway.
static bool suits_prologue(const dnn_step *prologue, const hopper_plan *plan) {
    const gpu_hopper_arguments *arguments = &plan->arguments;
    const int64_t depth = arguments->depth;
    bool is_hidden = depth * arguments->across < 2 * depth + arguments->columns &&
                     (arguments->parts < arguments->tiles || gpu_wishes_hopper(&prologue->op));
    return gpu_is_light_prologue(prologue, depth) &&
           (gpu_shares_slabs(&plan->main.tiles) ||
            (plan->main.tiles.tiling == GPU_ROWS && is_hidden));
}

static bool suits_epilogue(const dnn_step *epilogue, const hopper_plan *plan) {
    const gpu_attached_needs *needs = &plan->epilogue;
    for (int i = 0; i < epilogue->op.count; i++)
        if (epilogue->op.operands[i].dtype == DNN_U8) return false;
    bool has_images_in_order =
        !gpu_shares_slabs(&plan->main.tiles) && plan->arguments.tile.rows % needs->images == 0;
    return needs->can_paste && needs->read_bytes <= MOST_READ_BYTES && needs->channels % 8 == 0 &&
           plan->arguments.columns % needs->channels == 0 &&
           (needs->images == 1 || has_images_in_order);
}

// The filters come through a ring, which for shared slabs is the longer one. They stay instead, if
// that takes no stage from the input.
static bool lay_out_memory(const gpu_device *gpu, hopper_plan *plan) {
    enum { USEFUL_STAGES = 6 };
    gpu_hopper_arguments *arguments = &plan->arguments;
    const int64_t slab = (int64_t)plan->main.tiles.slab_rows * GPU_PANEL_ROW_BYTES;
    const int64_t filter = filter_bytes(plan);
    plan->ahead = plan->epilogue.read_bytes > 36 ? 2 : 3;
    arguments->coefficients_at = GPU_HOPPER_BARRIER_BYTES +
                                 2 * width_of(plan) * GPU_PANEL_ROW_BYTES +
                                 (plan->epilogue.folds > 0) * GPU_HOPPER_SUM_BYTES +
                                 plan->ahead * GPU_HOPPER_BATCH * 128 * plan->epilogue.read_bytes;
    int64_t coefficients = (int64_t)plan->prologue.coefficients * arguments->depth * 4;
    int64_t start = dnn_round_up(arguments->coefficients_at + coefficients, 1024);
    int64_t room = gpu->most_shared - start;
    int64_t inputs = dnn_min(room / (slab + filter), USEFUL_STAGES), filters = inputs;
    if (gpu_shares_slabs(&plan->main.tiles)) {
        inputs = room - 3 * slab >= 5 * filter ? 3 : 2;
        filters = dnn_min((room - inputs * slab) / filter, 9);
    }
    int64_t all = (int64_t)arguments->slabs * arguments->taps + arguments->added_slabs;
    arguments->keeps_filters =
        all <= GPU_HOPPER_STAGES && room - all * filter >= dnn_max(inputs, 2) * slab;
    if (arguments->keeps_filters) {
        inputs = dnn_min((room - all * filter) / slab, USEFUL_STAGES);
        filters = all;
    }
    if (!arguments->keeps_filters && filters < 3) return false;
    arguments->input_stages = (int)inputs, arguments->filter_stages = (int)filters;
    arguments->input_at = (int)start, arguments->filters_at = (int)(start + inputs * slab);
    plan->shared_bytes = (int)(arguments->filters_at + filters * filter);
    return true;
}

// Completes all of a plan but its module, if the kernel can do the whole step.
static bool make_plan(const gpu_device *gpu, const dnn_step *step, hopper_plan *plan) {
    const dnn_op *op = &step->op;
    const dnn_tensor *t = op->operands;
    const dnn_step *prologue = step->attached[0], *epilogue = step->attached[DNN_EPILOGUE];
    if (!dnn_is_product(op) || op->kind == DNN_CONV_FILTER || step->attached[1]) return false;
    int64_t elements = dnn_max(dnn_tensor_count(&t[0]), dnn_tensor_count(&t[2]));
    if (!gpu_suits_hopper(gpu, op, elements) || t[2].dtype != t[0].dtype) return false;
    *plan = (hopper_plan){.prologue = gpu_needs_of(prologue), .epilogue = gpu_needs_of(epilogue)};
    if (!describe(op, plan)) return false;
    share_out(gpu, plan);
    if (prologue && !suits_prologue(prologue, plan)) return false;
    if (epilogue && !suits_epilogue(epilogue, plan)) return false;
    return plan->arguments.columns % 8 == 0 && lay_out_memory(gpu, plan);
}

static bool absorbs(const gpu_device *gpu, const dnn_step *step) {
    hopper_plan plan;
    return make_plan(gpu, step, &plan);
}

bool gpu_can_sum_products(const dnn_device *device, const dnn_op *op) {
    return absorbs((const gpu_device *)device, &(dnn_step){.op = *op});
}

static void write_source(const dnn_step *step, const hopper_plan *plan, dnn_text *out) {
    const gpu_hopper_arguments *arguments = &plan->arguments;
    const dnn_step *prologue = step->attached[0];
    const bool adds_product = arguments->added_slabs > 0;
    gpu_tiles_source(&plan->main.tiles, step->op.operands[0].dtype, out);
    dnn_text_add(out, "constexpr int COLUMNS = %d, DEPTH = %d, FILTER_BYTES = %d;\n",
                 plan->columns_each, arguments->depth <= 32 && !adds_product ? 32 : 64,
                 filter_bytes(plan));
    dnn_text_add(out, "constexpr int READ_BYTES = %d, AHEAD = %d;\n", plan->epilogue.read_bytes,
                 plan->ahead);
    dnn_text_add(out, "constexpr bool IS_TRANSPOSED = %d, ADDS_PRODUCT = %d;\n",
                 plan->main.is_transposed, adds_product);
    dnn_text_add(out, "constexpr bool IS_KEPT = %d, BY_IMAGE = %d;\n",
                 prologue && prologue->is_kept, arguments->images > 1);
    gpu_attached_source(prologue, "prologue", 8, out);
    gpu_attached_source(step->attached[DNN_EPILOGUE], "epilogue", 8, out);
}

static dnn_status add(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    hopper_plan plan;
    if (!make_plan(gpu, step, &plan)) return DNN_OK;
    bool is_fused = dnn_step_has_attached(step);
    gpu_candidate *candidate =
        gpu_propose(out, &gpu_hopper, is_fused, "%s", gpu_tiling_name(&plan.main.tiles));
    if (!candidate) return DNN_OK;
    dnn_text source = {0};
    write_source(step, &plan, &source);
    DNN_TRY(gpu_request(gpu, &source, "hopper.cu", &plan.module));
    int64_t meetings = (int64_t)plan.arguments.parts + plan.arguments.images - 1;
    candidate->workspace =
        (size_t)(meetings * plan.epilogue.folds * plan.arguments.columns) * sizeof(float);
    candidate->can_reverse = plan.arguments.images == 1;
    return gpu_add(out, &plan, sizeof plan);
}

// A step without sweeps is usually better off with a library, but none has a sum of products.
static dnn_status list(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    if (dnn_step_has_attached(step) && absorbs(gpu, step)) return add(gpu, step, out);
    bool is_wanted = step->op.kind == DNN_MATMUL_SUM || out->breadth == GPU_ALL;
    return is_wanted ? add(gpu, &(dnn_step){.op = step->op}, out) : DNN_OK;
}

static dnn_status map_factors(const hopper_plan *plan, const factors *self, const dnn_tensor *input,
                              const dnn_tensor *filters, gpu_tensor_map maps[2]) {
    const int box[] = {1, self->is_transposed ? 64 : plan->columns_each, 1};
    DNN_TRY(gpu_map_slabs(&self->tiles, input, &maps[0]));
    return gpu_map_boxes(dnn_tensor_data(filters), &self->filters, box, &maps[1]);
}

static dnn_status run(gpu_device *gpu, const dnn_step *step, const gpu_candidate *candidate,
                      void *workspace) {
    const hopper_plan *plan = candidate->plan;
    const dnn_tensor *t = step->op.operands;
    const dnn_step *prologue = candidate->absorbs ? step->attached[0] : NULL;
    const dnn_step *epilogue = candidate->absorbs ? step->attached[DNN_EPILOGUE] : NULL;
    gpu_hopper_arguments arguments = plan->arguments;
    arguments.result = dnn_tensor_data(&t[2]);
    arguments.partials = workspace;
    arguments.is_reversed = step->is_reversed;
    if (prologue) gpu_attached_operands(prologue, &arguments.prologue);
    if (epilogue) gpu_attached_operands(epilogue, &arguments.epilogue);
    const dnn_tensor *input = prologue ? gpu_prologue_source(prologue) : &t[0];
    DNN_TRY(map_factors(plan, &plan->main, input, &t[1], arguments.maps[0]));
    if (step->op.kind == DNN_MATMUL_SUM) {
        DNN_TRY(map_factors(plan, &plan->added, &t[3], &t[4], arguments.maps[1]));
        arguments.factor = dnn_tensor_data(&t[5]);
    }
    gpu_grid grid = {(int64_t)arguments.parts * arguments.across,
                     {GPU_HOPPER_THREADS + (prologue ? 128 : 0), 1, 1},
                     (unsigned)plan->shared_bytes};
    DNN_TRY(gpu_launch(gpu, plan->module, "convolve", grid, &arguments));
    int64_t sums = (int64_t)arguments.images * plan->epilogue.folds * arguments.channels;
    if (sums == 0) return DNN_OK;
    grid = (gpu_grid){dnn_ceil_div(sums, 32), .threads = {32, GPU_SHARE_ROWS, 1}};
    if (arguments.images > 1) grid = gpu_grid_for(sums);
    return gpu_launch(gpu, plan->module, "finish", grid, &arguments);
}

const gpu_family gpu_hopper = {.name = "hopper",
                               .absorbs = absorbs,
                               .list = list,
                               .run = run,
                               .release = free,
                               .has_rivals = true};
