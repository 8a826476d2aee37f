// Launches kernels/scan.cu.
#include "cuda/gpu.h"

// The lanes of a warp that share a row. Together with those of its neighbours, they should cover
// whole sectors of memory.
static int64_t lanes_along(const dnn_op *op) {
    enum { SECTOR = 8 };
    const int64_t length = op->operands[0].shape[1], inner = op->operands[0].shape[2];
    const int64_t across = dnn_floor_power(dnn_min(inner, 32));
    const int64_t least = dnn_min(dnn_ceil_div(SECTOR, across), dnn_ceil_power(length));
    return dnn_clamp(dnn_ceil_power(dnn_ceil_div(length, GPU_SCAN_EACH)), least, 32 / across);
}

static gpu_grid share_out(const gpu_device *gpu, const dnn_op *op, gpu_scan_arguments *sizes) {
    enum { BLOCKS_WANTED_EACH = 6, LEAST_TILES = 2 };
    const int64_t *shape = op->operands[0].shape, rows = shape[0] * shape[2];
    const int64_t along = lanes_along(op), warps = dnn_ceil_div(rows, 32 / along);
    const int64_t blocks_wanted = (int64_t)gpu->processors * BLOCKS_WANTED_EACH;
    int64_t down =
        dnn_floor_power(dnn_clamp(blocks_wanted * GPU_SCAN_WARPS / warps, 1, GPU_SCAN_WARPS));
    down = dnn_min(down, dnn_ceil_power(dnn_ceil_div(shape[1], along * GPU_SCAN_EACH)));
    const int64_t deep = GPU_SCAN_WARPS / down, blocks = dnn_ceil_div(warps, deep);
    const int64_t tile = down * along * GPU_SCAN_EACH, wanted = dnn_max(blocks_wanted / blocks, 1);
    const int64_t segment = tile * dnn_max(dnn_ceil_div(shape[1], wanted * tile), LEAST_TILES);
    *sizes = (gpu_scan_arguments){.rows = rows,
                                  .length = shape[1],
                                  .inner = shape[2],
                                  .segment = segment,
                                  .segments = dnn_ceil_div(shape[1], segment),
                                  .is_reversed = op->is_reversed};
    return (gpu_grid){blocks * sizes->segments, .threads = {32, (unsigned)down, (unsigned)deep}};
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    gpu_device *gpu = gpu_enter(device);
    const dnn_dtype x = step->op.operands[0].dtype, y = step->op.operands[1].dtype;
    const dnn_dtype sum = y == DNN_F16 || y == DNN_BF16 ? DNN_F32 : y;
    gpu_scan_arguments sizes;
    share_out(gpu, &step->op, &sizes);
    if (sizes.segments > 1)
        step->workspace = (size_t)dnn_dtype_bytes(sum, sizes.rows * sizes.segments);
    dnn_text source = {0};
    dnn_text_add(&source, "#include \"cuda/kernels/pack.cuh\"\nconstexpr int ALONG = %d;\n",
                 (int)lanes_along(&step->op));
    dnn_text_add(&source, "typedef %s X;\ntypedef %s Y;\ntypedef %s Sum;\n", dnn_dtype_names[x],
                 dnn_dtype_names[y], dnn_dtype_names[sum]);
    return gpu_request(gpu, &source, "scan.cu", (gpu_module **)&step->plan);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    gpu_device *gpu = gpu_enter(device);
    gpu_scan_arguments arguments;
    gpu_grid grid = share_out(gpu, &step->op, &arguments);
    arguments.x = dnn_tensor_data(&step->op.operands[0]);
    arguments.y = dnn_tensor_data(&step->op.operands[1]);
    arguments.totals = workspace;
    if (arguments.segments > 1) DNN_TRY(gpu_launch(gpu, step->plan, "total", grid, &arguments));
    return gpu_launch(gpu, step->plan, "scan", grid, &arguments);
}

const dnn_primitive gpu_scan = {.prepare = prepare, .run = run};
