// The family of kernels/grouped.cu: 3x3 filters in groups of up to 16 channels, from Ampere on.
#include <stdlib.h>

#include "cuda/own.h"

enum { LARGEST_IMAGE = 1 << 30 }; // Offsets within an image are 32 bits wide.

static bool is_narrow(const gpu_device *gpu, const dnn_op *op) {
    if (!dnn_is_conv(op)) return false;
    const dnn_window *window = &op->window;
    dnn_conv_roles t = dnn_conv_operands(op);
    int64_t channels = t.x->shape[1];
    bool fits = gpu->base.capability >= 80 && t.x->dtype != DNN_F32 && window->groups > 1 &&
                t.y->shape[1] == channels && channels % 8 == 0 && 16 % t.w->shape[1] == 0 &&
                dnn_tensor_count(t.x) / t.x->shape[0] <= LARGEST_IMAGE;
    for (int i = 0; i < 2; i++)
        fits &= window->size[i] == 3 && window->dilation[i] == 1 && window->pad_before[i] == 1 &&
                window->pad_after[i] == 1 && window->stride[i] == dnn_min(window->stride[0], 2);
    return fits;
}

static bool absorbs(const gpu_device *gpu, const dnn_step *step) {
    return is_narrow(gpu, &step->op) && gpu_can_paste(step);
}

static int64_t pixels_copied(const dnn_op *op, int64_t height, int64_t width) {
    int64_t stride = op->kind == DNN_CONV_DATA ? 1 : op->window.stride[0];
    int64_t pixels = ((height - 1) * stride + 3) * ((width - 1) * stride + 3);
    return op->kind == DNN_CONV_FILTER ? pixels + height * width + 1 : pixels;
}

static int64_t pixels_made(const dnn_op *op, int64_t height, int64_t width) {
    int64_t stride = op->kind == DNN_CONV_DATA ? op->window.stride[0] : 1;
    return op->kind == DNN_CONV_FILTER ? 0 : height * stride * width * stride;
}

// There are two stages and a tile of results, and in the end the threads' sums.
static int64_t shared_bytes(const dnn_op *op, int64_t height, int64_t width) {
    int64_t pixels = 2 * pixels_copied(op, height, width) + pixels_made(op, height, width);
    return dnn_max(pixels * GPU_SLAB_PITCH, (int64_t)GPU_SLAB_THREADS * 8 * sizeof(float));
}

// The tile that covers an image with the fewest pixels copied and multiplied. Returns how many
// tiles that takes. A card with little shared memory is better off with a block less.
static int64_t choose_tile(const gpu_device *gpu, const dnn_op *op, int64_t tile[2]) {
    enum { COST_OF_A_TILE = 48, MOST_SIDE = 16, RESERVED_BYTES = 1024, LEAST_ROOM = 48 << 10 };
    const int64_t room = dnn_max(gpu->most_shared / GPU_SLAB_BLOCKS - RESERVED_BYTES, LEAST_ROOM);
    const int64_t *image = dnn_conv_operands(op).y->shape + 2;
    int64_t least = INT64_MAX, best = 0;
    for (int64_t width = 1; width <= MOST_SIDE; width++) {
        const int64_t span = width > 8 ? 16 : 8, halves = 16 / span;
        for (int64_t height = halves;
             height <= MOST_SIDE && shared_bytes(op, height, width) <= room; height += halves) {
            int64_t tiles = dnn_ceil_div(image[0], height) * dnn_ceil_div(image[1], width);
            int64_t cost = tiles * (COST_OF_A_TILE + pixels_copied(op, height, width) +
                                    pixels_made(op, height, width) + height * span);
            if (cost >= least) continue;
            least = cost, best = tiles;
            tile[0] = height, tile[1] = width;
        }
    }
    return best;
}

static dnn_status add(gpu_device *gpu, const dnn_step *step, gpu_list *list, bool is_fused) {
    dnn_conv_roles t = dnn_conv_operands(&step->op);
    int64_t tile[2] = {1, 1}, tiles = choose_tile(gpu, &step->op, tile);
    if (!gpu_propose(list, &gpu_grouped, is_fused, "%dx%d", (int)tile[0], (int)tile[1]))
        return DNN_OK;
    gpu_own_plan plan = {.threads = GPU_SLAB_THREADS,
                         .shared_bytes = (unsigned)shared_bytes(&step->op, tile[0], tile[1]),
                         .slabs = dnn_ceil_div(t.x->shape[1], GPU_SLAB),
                         .tasks = t.x->shape[0] * tiles,
                         .tasks_at_once = 1,
                         .blocks_each = GPU_SLAB_BLOCKS};
    dnn_text source = {0};
    gpu_own_source(step, is_fused, 8, 8, &source);
    dnn_text_add(&source, GPU_NO_SPILLS "constexpr int WIDTH = %d, TILE_H = %d, TILE_W = %d;\n",
                 (int)t.w->shape[1], (int)tile[0], (int)tile[1]);
    return gpu_own_add(gpu, step, list, plan, &source, "grouped.cu");
}

static dnn_status list(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    if (!is_narrow(gpu, &step->op)) return DNN_OK;
    bool is_fused = dnn_step_has_attached(step) && gpu_can_paste(step);
    DNN_TRY(add(gpu, step, out, is_fused));
    return is_fused && out->breadth == GPU_ALL ? add(gpu, step, out, false) : DNN_OK;
}

const gpu_family gpu_grouped = {
    .name = "grouped", .absorbs = absorbs, .list = list, .run = gpu_own_run, .release = free};
