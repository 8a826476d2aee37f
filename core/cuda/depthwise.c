// The family of kernels/depthwise.cu: one filter for each channel, in any dtype and on any card.
#include <stdlib.h>

#include "cuda/own.h"

enum {
    LARGEST_FILTER = 7,
    LARGEST_IMAGE = 1 << 28, // Offsets within an image are 32 bits wide.
};

// How a thread's registers are spent. kernels/depthwise.cu explains the names.
typedef struct {
    int width, columns, registers, ahead, unroll;
} layout;

static bool is_depthwise(const dnn_op *op) {
    if (!dnn_is_conv(op)) return false;
    const dnn_window *window = &op->window;
    dnn_conv_roles t = dnn_conv_operands(op);
    int size = window->size[0], stride = window->stride[0];
    int64_t elements = dnn_max(dnn_tensor_count(t.x), dnn_tensor_count(t.y));
    bool fits = window->groups > 1 && window->groups == t.x->shape[1] &&
                window->groups == t.y->shape[1] && size > 1 && size <= LARGEST_FILTER &&
                stride <= 2 && elements / t.x->shape[0] <= LARGEST_IMAGE &&
                elements / window->groups <= INT32_MAX / 2;
    for (int i = 0; i < 2; i++)
        fits &= window->size[i] == size && window->stride[i] == stride &&
                window->dilation[i] == 1 && window->pad_before[i] >= 0 &&
                window->pad_before[i] < size;
    return fits;
}

static bool absorbs(const gpu_device *gpu, const dnn_step *step) {
    return is_depthwise(&step->op) && gpu_can_paste(step);
}

// Large filters leave registers for only one channel, and then a wide strip spreads the halo.
static layout usual_layout(const dnn_op *op, bool is_fused) {
    const int size = op->window.size[0], stride = op->window.stride[0];
    const int64_t height = dnn_conv_operands(op).x->shape[2];
    const bool is_filter = op->kind == DNN_CONV_FILTER;
    layout self = {.width = 1, .columns = 7, .registers = 168, .ahead = 2, .unroll = 2};
    if (size <= 3) {
        self.width = 4, self.columns = stride == 2 ? 1 : 2;
        if (!is_fused) self.registers = 128;
    } else if (stride == 2) {
        self.width = size <= 5 ? 2 : 1, self.columns = 2;
        if (!is_fused && !is_filter && size <= 5) self.registers = 128;
    } else if (size <= 5 && !is_fused) {
        self.registers = 128;
    }
    if (size > 5 && is_filter) self.ahead = 1;
    // A small image is unrolled whole, which drops the products with padding.
    bool is_light = is_filter || (size <= 5 && !is_fused);
    if (height <= 7 || (height <= 14 && stride == 1 && is_light)) self.unroll = 20;
    return self;
}

// A block should cover whole sectors of memory, and a divisor of the channels.
static int choose_lanes(int64_t vectors, int width) {
    static const int choices[] = {32, 24, 16, 20, 12, 8};
    for (int i = 0; i < DNN_COUNT(choices); i++)
        if (vectors % choices[i] == 0 && choices[i] * width >= 32) return choices[i];
    if (width == 1 && vectors > 64) return 32;
    return (int)dnn_ceil_div(vectors, dnn_ceil_div(vectors, 32));
}

// A tall image, or one of a few, is cut into several walks so that there are tasks for all.
static int64_t count_segments(const gpu_device *gpu, int64_t height, int64_t threads) {
    enum { THREADS_WANTED = 384, SHORTEST = 7, USUAL = 28 };
    int64_t wanted = (int64_t)gpu->processors * THREADS_WANTED / threads;
    int64_t least = height > 2 * (int64_t)USUAL ? dnn_ceil_div(height, USUAL) : 1;
    return dnn_max(least, dnn_min(wanted, height / SHORTEST));
}

static dnn_status add(gpu_device *gpu, const dnn_step *step, gpu_list *list, bool is_fused,
                      layout self) {
    const dnn_op *op = &step->op;
    dnn_conv_roles t = dnn_conv_operands(op);
    const int64_t channels = t.x->shape[1], *y = t.y->shape;
    while (channels % self.width != 0 || (t.x->dtype == DNN_F32 && self.width > 2)) self.width /= 2;
    self.columns = (int)dnn_min(self.columns, y[3]);
    if (!gpu_propose(list, &gpu_depthwise, is_fused, "%dx%d %d %d %d", self.width, self.columns,
                     self.registers, self.ahead, self.unroll))
        return DNN_OK;
    int64_t vectors = channels / self.width, strips = dnn_ceil_div(y[3], self.columns);
    if (op->kind == DNN_CONV_DATA)
        strips = dnn_ceil_div(t.x->shape[3], (int64_t)self.columns * op->window.stride[0]);
    int64_t segments = count_segments(gpu, y[2], y[0] * strips * vectors);
    int lanes = choose_lanes(vectors, self.width), tasks = lanes == 20 ? 8 : 128 / lanes;
    if (lanes == 24) tasks = 4;
    gpu_own_plan plan = {
        .threads = (unsigned)(lanes * tasks),
        .slabs = dnn_ceil_div(vectors, lanes),
        .tasks = y[0] * segments * strips,
        .tasks_at_once = tasks,
        .blocks_each = 2048 / self.registers / dnn_ceil_div((int64_t)lanes * tasks, 32),
    };
    dnn_text source = {0};
    gpu_own_source(step, is_fused, self.width, self.width, &source);
    dnn_text_add(&source, "constexpr int K = %d, PAD_TOP = %d, PAD_LEFT = %d;\n",
                 op->window.size[0], op->window.pad_before[0], op->window.pad_before[1]);
    dnn_text_add(&source, "constexpr int V = %d, COLUMNS = %d, AHEAD = %d, UNROLL = %d;\n",
                 self.width, self.columns, self.ahead, self.unroll);
    dnn_text_add(&source, "constexpr int SEGMENTS = %d, LANES = %d, TASKS = %d, BLOCKS = %d;\n",
                 (int)segments, lanes, tasks, (int)plan.blocks_each);
    return gpu_own_add(gpu, step, list, plan, &source, "depthwise.cu");
}

static dnn_status list(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    const dnn_op *op = &step->op;
    if (!is_depthwise(op) || !gpu_is_worth_compiling(op)) return DNN_OK;
    bool is_fused = dnn_step_has_attached(step) && gpu_can_paste(step);
    layout usual = usual_layout(op, is_fused);
    DNN_TRY(add(gpu, step, out, is_fused, usual));
    // A large filter and an epilogue that reads more images may not fit in the registers together.
    bool is_crowded =
        op->window.size[0] > 5 && gpu_needs_of(step->attached[DNN_EPILOGUE]).reads > 0;
    if (is_fused && (out->breadth == GPU_ALL || (out->breadth == GPU_USUAL && is_crowded)))
        DNN_TRY(add(gpu, step, out, false, usual_layout(op, false)));
    return DNN_OK;
}

const gpu_family gpu_depthwise = {
    .name = "depthwise", .absorbs = absorbs, .list = list, .run = gpu_own_run, .release = free};
