// 3x3 convolutions with narrow groups, as in ResNeXt and RegNet, and their two gradients. They
// have so little arithmetic that only memory should bound them, which the library's do not reach.
//
// A block copies a tile of pixels, 64 channels deep, to shared memory. Each of its four warps takes
// 16 of the channels as one dense group, whose filters are block-diagonal, and multiplies 16 pixels
// at a time on the tensor cores. Blocks stay for many tiles, so filters stay in registers.
//
// What is then scarce is the processor's cache, which serves one line in a clock. So the 16 pixels
// are a row, which slides down the tile and keeps its fragments for the three taps that meet them.
// And results go back through shared memory, from where the epilogue reads and writes whole lines.
//
// own.c defines the FORM, the dtype T and the sizes, and grouped.c the groups' WIDTH and the tile's
// size in pixels of y. The pad is 1.
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/shares.cuh"

constexpr int SLABS = (C + GPU_SLAB - 1) / GPU_SLAB, TAPS = 9, V = 8;
constexpr int TILES_DOWN = (Y_H + TILE_H - 1) / TILE_H, TILES_ACROSS = (Y_W + TILE_W - 1) / TILE_W;
constexpr int X_ROWS = (TILE_H - 1) * STRIDE + 3, X_COLUMNS = (TILE_W - 1) * STRIDE + 3;
typedef Pack<T, V> Chunk;

// In a narrow tile, the 16 places are a row of its upper half and a row of its lower half.
constexpr int SPAN = TILE_W > 8 ? 16 : 8, STEPS = TILE_H * SPAN / 16;
inline int row_of(int place) { return place / SPAN * STEPS; }
inline int column_of(int place) { return min(place % SPAN, TILE_W - 1); }
inline bool is_in_tile(int place) { return place % SPAN < TILE_W; }

inline int slab_start() { return blockIdx.x % SLABS * GPU_SLAB; }
inline int warp_start() { return slab_start() + threadIdx.x / 32 * 16; }

// Outside the products, a thread keeps eight channels, of one pixel in each round.
constexpr int EACH_ROUND = GPU_SLAB_THREADS / 8;
inline int own_pixel(int round) { return round * EACH_ROUND + threadIdx.x / 8; }
inline int own_channel() { return slab_start() + threadIdx.x % 8 * V; }

extern __shared__ uint4 memory[];

struct Tile {
    i64 image;
    int top, left;
    explicit Tile(unsigned index)
        : image(index / (TILES_DOWN * TILES_ACROSS)),
          top(index / TILES_ACROSS % TILES_DOWN * TILE_H), left(index % TILES_ACROSS * TILE_W) {}
};

// A window of an H x W image in shared memory. It is 0 outside the image, and in SPARE more pixels.
template <int H, int W, int ROWS, int LENGTH, int SPARE = 0> struct Window {
    static constexpr int COLUMNS = LENGTH, SIZE = ROWS * COLUMNS + SPARE;
    static constexpr int ROUNDS = (SIZE + EACH_ROUND - 1) / EACH_ROUND;
    uint4 chunks[SIZE][GPU_SLAB_PITCH / 16];

    T *own_chunk(int round) { return (T *)&chunks[own_pixel(round)][threadIdx.x % 8]; }

    // Where in its image the thread's chunk of a round lies, or -1.
    static int own_offset(int round, int top, int left) {
        const int own = own_pixel(round), y = top + own / COLUMNS, x = left + own % COLUMNS;
        const bool exists =
            own < ROWS * COLUMNS && (unsigned)y < H && (unsigned)x < W && own_channel() < C;
        return exists ? (y * W + x) * C + own_channel() : -1;
    }

    // Returns a bit for each round, which says whether that pixel lies in the image.
    unsigned start_copy(const void *images, i64 image, int top, int left) {
        const T *from = (const T *)images + image * H * W * C;
        unsigned inside = 0;
        // Unrolled further, the rounds' addresses would crowd the sums out of the registers.
        _Pragma("unroll 4") for (int round = 0; round < ROUNDS; round++) {
            const int offset = own_offset(round, top, left);
            inside |= (offset >= 0) << round;
            if (own_pixel(round) < SIZE)
                start_copy_16(shared_address(own_chunk(round)), from + max(offset, 0), offset >= 0);
        }
        return inside;
    }

    // The padding stays 0.
    void apply(prologue::Sweep &before, unsigned inside) {
        UNROLLED (int round = 0; prologue::EXISTS && round < ROUNDS; round++) {
            if (!(inside >> round & 1)) continue;
            const Chunk chunk = Chunk::load(own_chunk(round));
            float values[V];
            EACH_LANE (i) values[i] = chunk[i];
            before.apply(values);
            Chunk::of(values).store(own_chunk(round));
        }
    }

    // The warp's channels of 16 pixels, of which a thread names that of place `lane % 16`.
    template <bool TRANSPOSED> uint4 fragments(int pixel) const {
        return load_fragments<TRANSPOSED>(shared_address(&chunks[pixel][threadIdx.x / 16]));
    }

    // Rounds the warp's sums of a step into the pixels that lie GAP apart from `first` on.
    template <int GAP> void put(const float (&sums)[2][4], int step, int first = 0) {
        UNROLLED (int i = 0; i < 4; i++) {
            const int half = i / 2, place = lane() / 4 + i % 2 * 8;
            const int pixel = first + ((row_of(place) + step) * COLUMNS + place % SPAN) * GAP;
            T *chunk = (T *)&chunks[pixel][threadIdx.x / 32 * 2 + half];
            if (is_in_tile(place))
                Pack<T, 2>::of(sums[half] + i % 2 * 2).store(chunk + lane() % 4 * 2);
        }
    }
};

// The fragments under each tap at the 16 places, in a window whose pixels lie GAP apart.
template <int GAP, bool TRANSPOSED> struct Taps {
    uint4 under[TAPS];

    template <class Window> void move_to(const Window &window, int step) {
        const int place = lane() % 16;
        const int corner = ((row_of(place) + step) * Window::COLUMNS + column_of(place)) * GAP;
        UNROLLED (int tap = 0; tap < TAPS; tap++) {
            const int pixel = corner + tap / 3 * Window::COLUMNS + tap % 3;
            if (step > 0 && tap + 3 * GAP < TAPS) under[tap] = under[tap + 3 * GAP];
            else under[tap] = window.template fragments<TRANSPOSED>(pixel);
        }
    }
};

// Works on each of the block's tiles in one Stage of shared memory, while the next is copied to
// another. `start` begins a tile's copies, and returns what that of the stage's input does.
template <class Stage, class Start, class Work>
void each_tile(const gpu_conv_arguments &arguments, Start start, Work work) {
    Stage *stages = (Stage *)memory;
    const unsigned tasks = arguments.tasks, step = gridDim.x / SLABS;
    unsigned inside = start(stages[0], Tile(blockIdx.x / SLABS));
    prologue::Sweep before(arguments.prologue, min(own_channel(), C - V));
    for (unsigned index = blockIdx.x / SLABS, turn = 0; index < tasks; index += step, turn ^= 1) {
        wait_for_copies();
        stages[turn].apply(before, inside);
        __syncthreads();
        if (index + step < tasks) inside = start(stages[turn ^ 1], Tile(index + step));
        work(stages[turn], Tile(index));
    }
}

// Takes a tile of results, which lies after the two stages, to their H x W image.
template <class Stage, int H, int W, int GAP> struct Epilogue {
    typedef Window<H, W, TILE_H * GAP, TILE_W * GAP> Results;
    static constexpr int BATCH = sizeof(epilogue::Sweep::Pixel) > 32 ? 2 : 4;
    Results &results = *(Results *)((Stage *)memory + 2);
    epilogue::Sweep sweep;
    float totals[epilogue::TOTALS + 1][V] = {};

    explicit Epilogue(const gpu_conv_arguments &arguments)
        : sweep(arguments.epilogue, min(own_channel(), C - V)) {}

    void run(const Tile &tile, void *images) {
        const i64 start = tile.image * H * W * C;
        ROLLED (int first = 0; first < Results::ROUNDS; first += BATCH) {
            epilogue::Sweep::Pixel pixels[BATCH];
            int offsets[BATCH];
            UNROLLED (int u = 0; u < BATCH; u++) {
                offsets[u] = Results::own_offset(first + u, tile.top * GAP, tile.left * GAP);
                pixels[u] = sweep.fetch(start + offsets[u], offsets[u] >= 0);
            }
            if (first == 0) __syncthreads(); // The other warps have put their results.
            UNROLLED (int u = 0; u < BATCH; u++) {
                if (offsets[u] < 0) continue;
                Chunk chunk = Chunk::load(results.own_chunk(first + u));
                float values[V];
                EACH_LANE (i) values[i] = chunk[i];
                sweep.apply_to_rounded(values, pixels[u], start + offsets[u], true);
                if (epilogue::REPLACES) chunk = Chunk::of(values);
                chunk.store((T *)images + start + offsets[u]);
            }
        }
        // A tile is summed first, so that the rounding of a long sum of like squares has no bias.
        UNROLLED (int fold = 0; fold < epilogue::TOTALS; fold++)
            EACH_LANE (i) totals[fold][i] += sweep.totals[fold][i], sweep.totals[fold][i] = 0;
    }

    void leave_share(const gpu_conv_arguments &arguments) {
        float *sums = (float *)memory;
        float *share = arguments.partials + (i64)(blockIdx.x / SLABS) * epilogue::TOTALS * C;
        const int channel = slab_start() + threadIdx.x;
        UNROLLED (int fold = 0; fold < epilogue::TOTALS; fold++) {
            __syncthreads();
            Pack<float, V>::of(totals[fold]).store(sums + threadIdx.x * V);
            __syncthreads();
            if (threadIdx.x >= GPU_SLAB || channel >= C) continue;
            float sum = 0;
            UNROLLED (int row = 0; row < EACH_ROUND; row++)
                sum += sums[row * GPU_SLAB + threadIdx.x];
            share[fold * C + channel] = sum;
        }
    }
};

// Where a weight lies, by the warp's output and input channel; or -1 between groups.
inline int weight_offset(int output, int input, int tap) {
    const bool exists = output / WIDTH == input / WIDTH && warp_start() + output < C;
    return exists ? ((warp_start() + output) * TAPS + tap) * WIDTH + input % WIDTH : -1;
}

// The warp's filters, as two halves of 8 columns.
template <bool TRANSPOSED> struct Filters {
    unsigned fragments[TAPS][2][2] = {};

    explicit Filters(const T *weights) {
        UNROLLED (int i = 0; i < TAPS * 8; i++) {
            const int tap = i / 8, half = i / 4 % 2, high = i / 2 % 2;
            const int from = lane() % 4 * 2 + high * 8 + i % 2, to = half * 8 + lane() / 4;
            const int offset =
                TRANSPOSED ? weight_offset(from, to, tap) : weight_offset(to, from, tap);
            if (offset >= 0 && (WIDTH > 8 || half == high))
                fragments[tap][half][high] |= weights[offset].bits << i % 2 * 16;
        }
    }

    // Groups of up to 8 channels need only the two blocks on the diagonal.
    void apply(int tap, uint4 pixels, float (*sums)[4]) const {
        UNROLLED (int half = 0; half < 2; half++) {
            const unsigned(&own)[2] = fragments[tap][half];
            if (WIDTH > 8) multiply<T>(sums[half], pixels, own[0], own[1]);
            else
                multiply<T>(sums[half],
                            half ? uint2{pixels.z, pixels.w} : uint2{pixels.x, pixels.y},
                            own[half]);
        }
    }
};

typedef Window<X_H, X_W, X_ROWS, X_COLUMNS> Inputs;

inline unsigned start_inputs(Inputs &x, const gpu_conv_arguments &arguments, const Tile &tile) {
    return x.start_copy(arguments.x, tile.image, tile.top * STRIDE - 1, tile.left * STRIDE - 1);
}

inline void conv(const gpu_conv_arguments &arguments) {
    typedef Inputs Stage;
    const Filters<false> filters((const T *)arguments.w);
    Epilogue<Stage, Y_H, Y_W, 1> after(arguments);
    auto start = [&](Stage &x, const Tile &tile) { return start_inputs(x, arguments, tile); };
    each_tile<Stage>(arguments, start, [&](const Stage &x, const Tile &tile) {
        Taps<STRIDE, false> taps;
        UNROLLED (int step = 0; step < STEPS; step++) {
            float sums[2][4] = {};
            taps.move_to(x, step);
            UNROLLED (int tap = 0; tap < TAPS; tap++) filters.apply(tap, taps.under[tap], sums);
            after.results.put<1>(sums, step);
        }
        after.run(tile, arguments.y);
    });
    after.leave_share(arguments);
}

// With a stride, the pixels of dx fall into phases, each of which only some taps reach.
inline void conv_data(const gpu_conv_arguments &arguments) {
    typedef Window<Y_H, Y_W, TILE_H + 2, TILE_W + 2> Stage;
    const Filters<true> filters((const T *)arguments.w);
    Epilogue<Stage, X_H, X_W, STRIDE> after(arguments);
    auto start = [&](Stage &dy, const Tile &tile) {
        return dy.start_copy(arguments.y, tile.image, tile.top - 1, tile.left - 1);
    };
    each_tile<Stage>(arguments, start, [&](const Stage &dy, const Tile &tile) {
        Taps<1, false> taps;
        UNROLLED (int step = 0; step < STEPS; step++) {
            taps.move_to(dy, step);
            UNROLLED (int phase = 0; phase < STRIDE * STRIDE; phase++) {
                const int row = phase / STRIDE, column = phase % STRIDE;
                float sums[2][4] = {};
                UNROLLED (int tap = 0; tap < TAPS; tap++) {
                    const int down = row + 1 - tap / 3, across = column + 1 - tap % 3;
                    if (down % STRIDE == 0 && across % STRIDE == 0)
                        filters.apply(tap, taps.under[4 + down / STRIDE * 3 + across / STRIDE],
                                      sums);
                }
                after.results.put<STRIDE>(sums, step, row * TILE_W * STRIDE + column);
            }
        }
        after.run(tile, arguments.x);
    });
    after.leave_share(arguments);
}

// Each block leaves its share of dw among the partial sums.
inline void conv_filter(const gpu_conv_arguments &arguments) {
    struct Stage : Inputs {
        Window<Y_H, Y_W, TILE_H, TILE_W, 1> dy; // The places outside the tile read its spare zeros.
    };
    float sums[TAPS][2][4] = {};
    auto start = [&](Stage &stage, const Tile &tile) {
        stage.dy.start_copy(arguments.y, tile.image, tile.top, tile.left);
        return start_inputs(stage, arguments, tile);
    };
    each_tile<Stage>(arguments, start, [&](const Stage &stage, const Tile &) {
        const int place = lane() % 16;
        Taps<STRIDE, true> taps;
        UNROLLED (int step = 0; step < STEPS; step++) {
            const int own = (row_of(place) + step) * TILE_W + place % SPAN;
            const uint4 dy = stage.dy.fragments<true>(is_in_tile(place) ? own : TILE_H * TILE_W);
            const uint4 outputs = {dy.x, dy.z, dy.y, dy.w};
            taps.move_to(stage, step);
            UNROLLED (int tap = 0; tap < TAPS; tap++) {
                multiply<T>(sums[tap][0], outputs, taps.under[tap].x, taps.under[tap].y);
                multiply<T>(sums[tap][1], outputs, taps.under[tap].z, taps.under[tap].w);
            }
        }
    });
    constexpr int EACH = WIDTH > 1 ? 2 : 1; // Neighbouring inputs then fill whole sectors.
    float *share = arguments.partials + (i64)(blockIdx.x / SLABS) * C * TAPS * WIDTH;
    UNROLLED (int i = 0; i < TAPS * 8; i += EACH) {
        const int tap = i / 8, half = i / 4 % 2;
        const int offset =
            weight_offset(lane() / 4 + i / 2 % 2 * 8, half * 8 + lane() % 4 * 2 + i % 2, tap);
        if (offset >= 0) Pack<float, EACH>::of(&sums[tap][half][i % 4]).store(share + offset);
    }
}

KERNEL __launch_bounds__(GPU_SLAB_THREADS, GPU_SLAB_BLOCKS)
    convolve(IN_PLACE gpu_conv_arguments arguments) {
    if constexpr (FORM == FORWARD) conv(arguments);
    else if constexpr (FORM == DATA) conv_data(arguments);
    else conv_filter(arguments);
}

KERNEL finish(IN_PLACE gpu_conv_arguments arguments) {
    constexpr int COUNT = C * (FORM == FILTER ? TAPS * WIDTH : epilogue::TOTALS);
    add_shares<COUNT>(arguments, [&](int i, float sum) {
        if (FORM == FILTER) write_one((T *)arguments.w + i, sum);
        else epilogue::Sweep::deliver(arguments.epilogue, i / C, i % C, sum);
    });
}
