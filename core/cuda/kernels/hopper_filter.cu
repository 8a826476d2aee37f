// dw = dy' prologue(x), summed over all pixels, on Hopper's tensor cores. With the prologue here
// and in hopper.cu, a layer's input is never stored: batch norm's own input stands for it.
//
// A block keeps a part of dw in its accumulators and takes a share of the tiles, so `finish` has
// to add the blocks' parts. Its warps have the roles that hopper.cu describes, but for the
// epilogue.
//
// For a 1x1 filter, two warpgroups each take 64 outputs, by one or two slabs of inputs. For a 3x3
// one, three warpgroups take the same 64 outputs by 64 inputs, each for one row of the filter. The
// three taps of that row are one operand of 192 columns, whose panels start one pixel apart.

constexpr bool HAS_TAPS = Tile::TAPS > 1, HAS_PROLOGUE = prologue::EXISTS;
constexpr int GROUPS = HAS_TAPS ? 3 : 2, PROLOGUE_WARPS = 15 - 4 * GROUPS;
constexpr int COLUMNS = 64 * (HAS_TAPS ? 3 : X_SLABS);
constexpr int X_BYTES = Tile::ROWS * ROW_BYTES, DY_BYTES = TILE_ROWS * ROW_BYTES;

#include "cuda/kernels/hopper_prologue.cuh"

struct Barriers {
    Barrier empty[GPU_HOPPER_STAGES], landed[GPU_HOPPER_STAGES], ready[GPU_HOPPER_STAGES];
};

struct Block {
    const gpu_filter_arguments &arguments;
    u8 *memory;
    int input, output, part;

    Block(const gpu_filter_arguments &given, u8 *shared) : arguments(given), memory(shared) {
        const int sharing = gridDim.x / given.parts, own = blockIdx.x % sharing;
        input = own % given.across * X_SLABS * 64, output = own / given.across * DY_SLABS * 64;
        part = blockIdx.x / sharing;
    }

    Barriers &barriers() const { return *(Barriers *)memory; }

    u8 *x(int slot, int slab) const {
        const int stage = X_SLABS * X_BYTES + DY_SLABS * DY_BYTES;
        return memory + GPU_HOPPER_BARRIER_BYTES + slot * stage + slab * X_BYTES;
    }

    u8 *dy(int slot, int slab) const { return x(slot, X_SLABS) + slab * DY_BYTES; }

    template <class Visit> void each_tile(Visit visit) const {
        Ring ring = {arguments.stages};
        ROLLED (int i = part; i < arguments.tiles; i += arguments.parts, ring.next())
            visit(Tile(arguments.tile, arguments.is_reversed ? arguments.tiles - 1 - i : i), ring);
    }
};

inline void fetch(const Block &block) {
    const gpu_filter_arguments &arguments = block.arguments;
    block.each_tile([&](const Tile &tile, Ring ring) {
        Barrier &landed = block.barriers().landed[ring.slot];
        block.barriers().empty[ring.slot].wait(ring.lap ^ 1);
        landed.arrive_expecting(X_SLABS * Tile::BYTES + DY_SLABS * DY_BYTES);
        UNROLLED (int i = 0; i < X_SLABS; i++)
            tile.copy(block.x(ring.slot, i), arguments.x, block.input + 64 * i, 0, landed);
        UNROLLED (int i = 0; i < DY_SLABS; i++)
            tile.copy_middle(block.dy(ring.slot, i), arguments.dy, block.output + 64 * i, landed);
    });
}

inline void run_prologue(const Block &block) {
    const gpu_filter_arguments &arguments = block.arguments;
    const int channel = block.input + lane() % 8 * V, last = arguments.inputs - V;
    prologue::Sweep first(arguments.prologue, min(channel, last));
    prologue::Sweep second(arguments.prologue, min(channel + 64, last));
    block.each_tile([&](const Tile &tile, Ring ring) {
        block.barriers().landed[ring.slot].wait(ring.lap);
        run_prologue_on(tile, block.x(ring.slot, 0), first, channel <= last);
        if (X_SLABS > 1) run_prologue_on(tile, block.x(ring.slot, 1), second, channel + 64 <= last);
        fence_async();
        block.barriers().ready[ring.slot].arrive_as_warp();
    });
}

inline void multiply(const Block &block, int group) {
    const gpu_filter_arguments &arguments = block.arguments;
    const int first_tap = HAS_TAPS ? 3 * group : 0, dy_slab = HAS_TAPS ? 0 : group;
    Barriers &barriers = block.barriers();
    Accumulator<T, COLUMNS> product;
    int last = -1;
    block.each_tile([&](const Tile &, Ring ring) {
        (HAS_PROLOGUE ? barriers.ready : barriers.landed)[ring.slot].wait(ring.lap);
        const unsigned dy = shared_address(block.dy(ring.slot, dy_slab));
        const unsigned x = shared_address(block.x(ring.slot, 0));
        begin_products();
        UNROLLED (int i = 0; i < TILE_ROWS / 16; i++) {
            const unsigned half = x + Tile::first_row(arguments.tile, i / 4, first_tap) * ROW_BYTES;
            product.multiply<true, true>(
                describe<true>(dy, i),
                describe<true>(half, i % 4, Tile::PITCH, HAS_TAPS ? ROW_BYTES : X_BYTES),
                last >= 0 || i > 0);
        }
        commit_products();
        wait_for_products<1>();
        if (last >= 0) barriers.empty[last].arrive_as_warp();
        last = ring.slot;
    });
    product.settle();
    product.each_pair([&](int row, int column, float2 pair) {
        const int output = block.output + 64 * dy_slab + row;
        const int tap = HAS_TAPS ? first_tap + column / 64 : 0;
        const int input = block.input + (HAS_TAPS ? column % 64 : column);
        const int filter = (block.part * arguments.outputs + output) * Tile::TAPS + tap;
        if (output < arguments.outputs && input < arguments.inputs)
            *(float2 *)&arguments.partials[filter * arguments.inputs + input] = pair;
    });
}

KERNEL __launch_bounds__(GPU_HOPPER_THREADS, 1) correlate(IN_PLACE gpu_filter_arguments arguments) {
    extern __shared__ __align__(1024) u8 memory[];
    const Block block(arguments, memory);
    Barriers &barriers = block.barriers();
    if (const int i = threadIdx.x; i < GPU_HOPPER_STAGES) {
        barriers.empty[i].init(4 * GROUPS), barriers.landed[i].init(1);
        barriers.ready[i].init(PROLOGUE_WARPS);
    }
    fence_async();
    __syncthreads();
    const int warp = warp_index();
    if (warp > PROLOGUE_WARPS) multiply(block, (warp - PROLOGUE_WARPS - 1) / 4);
    else if (HAS_PROLOGUE && warp > 0) run_prologue(block);
    else if (threadIdx.x == 0) fetch(block);
}

// threadIdx.x runs across the sums, four at a time, and y over the parts in a fixed order.
KERNEL finish(IN_PLACE gpu_filter_arguments arguments) {
    typedef Pack<float, 4> Four;
    __shared__ float by_row[GPU_FILTER_SHARE_ROWS][4][32];
    const int count = arguments.outputs * Tile::TAPS * arguments.inputs;
    const int first = (blockIdx.x * 32 + threadIdx.x) * 4;
    const int parts = first < count ? arguments.parts : 0;
    float sums[4] = {};
    _Pragma("unroll 8") for (int part = threadIdx.y; part < parts; part += GPU_FILTER_SHARE_ROWS) {
        const Four terms = Four::load(arguments.partials + part * count + first);
        UNROLLED (int i = 0; i < 4; i++) sums[i] += terms[i];
    }
    UNROLLED (int i = 0; i < 4; i++) by_row[threadIdx.y][i][threadIdx.x] = sums[i];
    __syncthreads();
    if (threadIdx.y > 0 || parts == 0) return;
    UNROLLED (int row = 1; row < GPU_FILTER_SHARE_ROWS; row++)
        UNROLLED (int i = 0; i < 4; i++) sums[i] += by_row[row][i][threadIdx.x];
    Pack<Result, 4>::of(sums).store((Result *)arguments.result + first);
}
