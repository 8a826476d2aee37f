#include "cuda/tiles.h"

#include "tensor/sweep.h"

enum {
    LEAST_ELEMENTS = 1 << 21,
    MOST_ROWS = 1 << 29, // The kernels count them in 32 bits.
    WIDEST_LINE = 46,    // A slab of a wider image's Line has more rows than a prologue takes.
    LINE_ROWS_STEP = 32, // Each length of a Line's slab takes a kernel of its own.
    MOST_PROLOGUE_WORK = 6,
    PATCH = 8,
};

static bool wishes(const dnn_op *op, const char *word) { return strstr(op->wishes.kernel, word); }

bool gpu_wishes_tiles(const dnn_op *op) { return wishes(op, "hopper") || wishes(op, "ampere"); }

bool gpu_has_wgmma(const gpu_device *gpu, const dnn_op *op) {
    return gpu->base.capability == 90 && !wishes(op, "ampere") && !wishes(op, "no wgmma");
}

bool gpu_suits_tiles(const dnn_op *op, int64_t elements) {
    const dnn_tensor *t = op->operands;
    return dnn_dtype_bytes(t[0].dtype, 1) == 2 &&
           (t[0].offset | t[1].offset | t[2].offset) % 16 == 0 &&
           (elements >= LEAST_ELEMENTS || gpu_wishes_tiles(op));
}

bool gpu_is_light_prologue(const dnn_step *prologue, int64_t channels) {
    gpu_attached_needs needs = gpu_needs_of(prologue);
    return needs.can_paste && needs.channels == channels && needs.reads == 0 && needs.folds == 0 &&
           prologue->op.sweep->store_count == 1 && needs.work <= MOST_PROLOGUE_WORK;
}

gpu_extent gpu_stack_of(int64_t length, int64_t rows, int64_t count, int64_t pitch) {
    return (gpu_extent){{length, rows, count, 1}, {pitch, rows * pitch, count * rows * pitch}};
}

bool gpu_tile_matrix(const dnn_tensor *matrix, gpu_tiles *out) {
    const int along = dnn_is_transposed(matrix) ? 1 : 2;
    const int64_t length = matrix->shape[along], rows = matrix->shape[3 - along];
    const int64_t pitch = dnn_leading_stride(matrix);
    *out = (gpu_tiles){.tiling = GPU_ROWS,
                       .input = gpu_stack_of(length, rows, 1, pitch),
                       .count = (int)dnn_ceil_div(rows, GPU_TILE_ROWS),
                       .slab_rows = GPU_TILE_ROWS,
                       .arguments = {.rows = (int)rows}};
    return matrix->shape[0] == 1 && pitch >= length && (pitch | length) % 8 == 0 &&
           matrix->offset % 16 == 0 && dnn_max(rows, length) <= MOST_ROWS;
}

static int64_t places_in_line(const int64_t *image) { return (image[0] + 1) * (image[1] + 1); }

static int64_t places_in_patches(const int64_t *image) {
    return dnn_round_up(image[0], PATCH) * dnn_round_up(image[1], PATCH);
}

// Sharing a slab among the taps is worth a fifth of the products, which zeros then take.
static gpu_tiling choose_tiling(const dnn_window *window, const int64_t *image) {
    for (int i = 0; i < 2; i++)
        if (window->size[i] != 3 || window->stride[i] != 1 || window->dilation[i] != 1 ||
            window->pad_before[i] != 1 || window->pad_after[i] != 1)
            return GPU_WINDOWS;
    int64_t line = image[1] <= WIDEST_LINE ? places_in_line(image) : INT64_MAX;
    int64_t patches = places_in_patches(image);
    if (4 * dnn_min(line, patches) > 5 * image[0] * image[1]) return GPU_WINDOWS;
    return line < patches ? GPU_LINE : GPU_PATCHES;
}

static void count_tiles(int64_t images, const int64_t *image, gpu_tiles *tiles) {
    int64_t down = image[0], across = image[1], places = images * down * across;
    tiles->slab_rows = GPU_TILE_ROWS;
    if (tiles->tiling == GPU_LINE) {
        const int64_t margin = image[1] + 2;
        places = images * places_in_line(image) - margin;
        tiles->slab_rows = (int)dnn_round_up(GPU_TILE_ROWS + 2 * margin, LINE_ROWS_STEP);
        down++, across++;
    } else if (tiles->tiling == GPU_PATCHES) {
        places = images * places_in_patches(image);
        tiles->slab_rows = 2 * GPU_HOPPER_PATCH_ROWS;
        down = dnn_ceil_div(down, PATCH), across = dnn_ceil_div(across, PATCH);
    }
    tiles->arguments.places = gpu_plane_of(down, across);
    tiles->count = (int)dnn_ceil_div(places, GPU_TILE_ROWS);
}

bool gpu_tile_images(const dnn_tensor *input, const dnn_tensor *result, const dnn_window *window,
                     bool is_turned, gpu_tiles *out) {
    const int64_t *in = input->shape, *image = result->shape + 2;
    const int64_t rows = in[0] * image[0] * image[1];
    *out = (gpu_tiles){.tiling = choose_tiling(window, image),
                       .input = gpu_stack_of(in[1], in[3], in[2], in[1]),
                       .arguments = {(int)rows, (int)image[0], (int)image[1], window->size[1]}};
    out->input.size[3] = in[0];
    count_tiles(in[0], image, out);
    bool fits = window->groups == 1 && in[1] % 8 == 0 && rows <= MOST_ROWS;
    for (int i = 0; i < 2; i++) {
        int64_t reach = (int64_t)(window->size[i] - 1) * window->dilation[i];
        if (reach > UINT8_MAX || (is_turned && window->stride[i] > 1)) return false;
        int first = is_turned ? window->pad_before[i] - (int)reach : -window->pad_before[i];
        out->arguments.corner[i] = out->places.first[i] = first;
        out->arguments.stride[i] = out->places.stride[i] = window->stride[i];
        out->arguments.dilation[i] = window->dilation[i];
        out->places.count[i] = (int)image[i] + (out->tiling == GPU_LINE);
    }
    return fits && gpu_can_visit(&out->input, &out->places);
}

void gpu_tile_source(const dnn_step *prologue, gpu_tiles *tiles) {
    int64_t *pitch = tiles->input.pitch, dense = pitch[0];
    for (int i = 0; i < 3; i++) pitch[i] = pitch[i] / dense * gpu_prologue_pitch(prologue);
}

const char *gpu_tiling_name(const gpu_tiles *tiles) {
    static const char *const names[] = {"Rows", "Windows", "Line", "Patches"};
    return names[tiles->tiling];
}

void gpu_tiles_source(const gpu_tiles *tiles, dnn_dtype dtype, dnn_text *out) {
    dnn_text_add(out, GPU_NO_SPILLS "#include \"cuda/kernels/hopper_tiles.cuh\"\n");
    dnn_text_add(out, "typedef %s T;\ntypedef %s", dnn_dtype_names[dtype], gpu_tiling_name(tiles));
    if (tiles->tiling == GPU_LINE) dnn_text_add(out, "<%d>", tiles->slab_rows);
    dnn_text_add(out, " Tile;\n");
}

static dnn_status map(const gpu_tiles *tiles, const void *data, int patch, int pixels,
                      gpu_tensor_map *out) {
    if (tiles->tiling == GPU_ROWS)
        return gpu_map_boxes(data, &tiles->input, (int[]){GPU_TILE_ROWS, 1, 1}, out);
    if (tiles->tiling == GPU_PATCHES)
        return gpu_map_boxes(data, &tiles->input, (int[]){patch, patch, 1}, out);
    return gpu_map_pixels(data, &tiles->input, &tiles->places, pixels, out);
}

dnn_status gpu_map_slabs(const gpu_tiles *tiles, const dnn_tensor *input, gpu_tensor_map *out) {
    return map(tiles, dnn_tensor_data(input), PATCH + 2, tiles->slab_rows, out);
}

dnn_status gpu_map_middles(const gpu_tiles *tiles, const dnn_tensor *input, gpu_tensor_map *out) {
    return map(tiles, dnn_tensor_data(input), PATCH, GPU_TILE_ROWS, out);
}
