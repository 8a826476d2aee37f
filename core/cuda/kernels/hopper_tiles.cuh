// The ways in which Hopper's kernels cut an input into tiles. A tile gives 128 rows of the result,
// in two halves, and comes to shared memory one slab of 64 channels at a time. Each way says:
//
//   ROWS, BYTES   what a slab takes in shared memory, and what the copy engine writes of that
//   TAPS          how many taps of the filters read one slab
//   PITCH         the rows from one group of eight to the next, as the tensor cores read them
//   copy_middle   copies the tile's own 128 rows of another tensor, without the border
//   first_row     where a half starts to read for a tap
//   result_row    the result's row for one of the tile's 128, or -1 if there is none
//   input_row     the input's row for one of ROWS, or -1 for a zero that must stay so
//   is_own        whether this tile, and not a neighbour, has that row in its middle
#pragma once

#include "cuda/kernels/coordinates.cuh"
#include "cuda/kernels/functions.cuh"
#include "cuda/kernels/wgmma.cuh"

constexpr int TILE_ROWS = GPU_TILE_ROWS;

// The rows of a matrix, which are the pixels of a 1x1 convolution.
struct Rows {
    static constexpr int ROWS = TILE_ROWS, BYTES = ROWS * ROW_BYTES, TAPS = 1, PITCH = 8;
    const gpu_tile_arguments &arguments;
    int top;

    Rows(const gpu_tile_arguments &given, int tile) : arguments(given), top(tile * TILE_ROWS) {}

    void copy(u8 *to, const gpu_tensor_map &input, int channel, int, Barrier &landed) const {
        copy_box(to, input, channel, top, 0, 0, landed);
    }

    void copy_middle(u8 *to, const gpu_tensor_map &other, int channel, Barrier &landed) const {
        copy(to, other, channel, 0, landed);
    }

    static int first_row(const gpu_tile_arguments &, int half, int) { return half * 64; }
    int result_row(int row) const { return top + row < arguments.rows ? top + row : -1; }
    int input_row(int row) const { return result_row(row); }
    static bool is_own(int) { return true; }
};

// Any window. The copy engine gathers the pixels under each tap, so the input crosses the cache
// once for each, and there can be no prologue.
struct Windows : Rows {
    int x, y, image;

    Windows(const gpu_tile_arguments &given, int tile) : Rows(given, tile) {
        const Coordinates at(given.places, top);
        x = at.x * given.stride[1] + given.corner[1], y = at.y * given.stride[0] + given.corner[0];
        image = at.image;
    }

    void copy(u8 *to, const gpu_tensor_map &input, int channel, unsigned tap,
              Barrier &landed) const {
        const int down = tap / arguments.taps_across, right = tap - down * arguments.taps_across;
        copy_pixels(to, input, channel, x, y, image, right * arguments.dilation[1],
                    down * arguments.dilation[0], landed);
    }
};

// A 3x3 window on small images. Each image gets a row of zeros above it and a column to its left,
// and all places are numbered in a line. A tap is then a constant distance along that line, so the
// nine of them read one slab. The results at the zeros are dropped.
template <int SLAB_ROWS> struct Line {
    static constexpr int ROWS = SLAB_ROWS, BYTES = ROWS * ROW_BYTES, TAPS = 9, PITCH = 8;
    const gpu_tile_arguments &arguments;
    unsigned start;

    Line(const gpu_tile_arguments &given, int tile) : arguments(given), start(tile * TILE_ROWS) {}

    int margin() const { return arguments.width + 2; }

    void copy(u8 *to, const gpu_tensor_map &input, int channel, int, Barrier &landed) const {
        const Coordinates at(arguments.places, start);
        copy_pixels(to, input, channel, at.x - 1, at.y - 1, at.image, 0, 0, landed);
    }

    void copy_middle(u8 *to, const gpu_tensor_map &other, int channel, Barrier &landed) const {
        Line middle = *this;
        middle.start += margin();
        middle.copy(to, other, channel, 0, landed);
    }

    static int first_row(const gpu_tile_arguments &given, int half, int tap) {
        return half * 64 + tap / 3 * given.places.across.value + tap % 3;
    }

    int result_row(int row) const { return input_row(margin() + row); }

    int input_row(int row) const {
        const Coordinates at(arguments.places, start + row);
        const int pixel = (at.image * arguments.height + at.y - 1) * arguments.width + at.x - 1;
        return at.x > 0 && at.y > 0 && pixel < arguments.rows ? pixel : -1;
    }

    bool is_own(int row) const { return (unsigned)(row - margin()) < TILE_ROWS; }
};

// A 3x3 window on large images. Each half is a patch of 8 x 8 pixels, and comes with its border.
struct Patches {
    static constexpr int HALF = GPU_HOPPER_PATCH_ROWS, ROWS = 2 * HALF, TAPS = 9, PITCH = 10;
    static constexpr int BYTES = 2 * PITCH * PITCH * ROW_BYTES;
    const gpu_tile_arguments &arguments;
    unsigned first;

    Patches(const gpu_tile_arguments &given, int tile) : arguments(given), first(2 * tile) {}

    void copy(u8 *to, const gpu_tensor_map &input, int channel, int, Barrier &landed) const {
        UNROLLED (int half = 0; half < 2; half++) {
            const Coordinates patch(arguments.places, first + half);
            copy_box(to + half * HALF * ROW_BYTES, input, channel, 8 * patch.x - 1, 8 * patch.y - 1,
                     patch.image, landed);
        }
    }

    void copy_middle(u8 *to, const gpu_tensor_map &other, int channel, Barrier &landed) const {
        UNROLLED (int half = 0; half < 2; half++) {
            const Coordinates patch(arguments.places, first + half);
            copy_box(to + half * PANEL_BYTES, other, channel, 8 * patch.x, 8 * patch.y, patch.image,
                     landed);
        }
    }

    int pixel_at(unsigned half, int down, int right) const {
        const Coordinates patch(arguments.places, first + half);
        const unsigned x = 8 * patch.x + right, y = 8 * patch.y + down;
        const int pixel = (patch.image * arguments.height + y) * arguments.width + x;
        return x < arguments.width && y < arguments.height && pixel < arguments.rows ? pixel : -1;
    }

    static int first_row(const gpu_tile_arguments &, int half, int tap) {
        return half * HALF + tap / 3 * PITCH + tap % 3;
    }

    int result_row(unsigned row) const { return pixel_at(row / 64, row / 8 % 8, row % 8); }

    int input_row(unsigned row) const {
        const int down = row % HALF / PITCH, right = row % HALF % PITCH;
        return down < PITCH ? pixel_at(row / HALF, down - 1, right - 1) : -1;
    }

    static bool is_own(unsigned row) {
        return row % HALF / PITCH - 1 < 8 && row % HALF % PITCH - 1 < 8;
    }
};
