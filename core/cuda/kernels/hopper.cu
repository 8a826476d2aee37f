// result = epilogue(prologue(input) x filters), on Hopper's tensor cores: a matrix product, a
// convolution or its data gradient, with the sweeps around it. The libraries multiply as fast, but
// leave those sweeps to passes of their own, and passes are what a training step waits for.
//
// One block stays on each processor, and its warps have roles, with barriers between them:
//
//   one warp        asks the copy engine for the input and the filters   empty -> landed
//   seven warps     run the prologue on the input, in place              landed -> ready
//   two warpgroups  multiply, half a tile each                           ready -> empty; -> filled
//   one warpgroup   runs the epilogue on the rounded product             filled -> drained
//
// A block keeps its WIDTH columns. So, as in a sweep, a thread of the epilogue keeps eight
// channels, with their coefficients and their sums in registers. Sizes are arguments, so that one
// kernel serves many layers.
#include "cuda/kernels/product.cuh"

constexpr bool HAS_PROLOGUE = prologue::EXISTS, SHARES_SLAB = Tile::TAPS > 1;
constexpr int PROLOGUE_WARPS = 7, FRONT_WARPS = HAS_PROLOGUE ? 8 : 4;

struct Barriers {
    Barrier empty[GPU_HOPPER_STAGES], landed[GPU_HOPPER_STAGES], ready[GPU_HOPPER_STAGES];
    Barrier filters_empty[GPU_HOPPER_STAGES], filters_landed[GPU_HOPPER_STAGES];
    Barrier filled[2], drained[2];
};
static_assert(sizeof(Barriers) <= GPU_HOPPER_BARRIER_BYTES);

// What a block has to do, and its shared memory, in the order that hopper.c counts it.
struct Block : Share {
    const gpu_product_arguments &arguments;
    u8 *memory;

    Block(const gpu_product_arguments &given, u8 *shared)
        : Share(given), arguments(given), memory(shared) {}

    Tile tile(int turn) const { return Tile(arguments.tile, first_tile + turn * tile_step); }

    // The slabs of an added product come last.
    int slabs() const { return arguments.slabs + (ADDS_PRODUCT ? arguments.added_slabs : 0); }
    bool is_added(int slab) const { return ADDS_PRODUCT && slab >= arguments.slabs; }
    int channel_of(int slab) const { return (is_added(slab) ? slab - arguments.slabs : slab) * 64; }

    Barriers &barriers() const { return *(Barriers *)memory; }
    u8 *product(int half) const {
        return memory + GPU_HOPPER_BARRIER_BYTES + half * WIDTH * ROW_BYTES;
    }
    float *sums() const { return (float *)product(2); }
    u8 *reads(int slot) const {
        return product(2) + (TOTALS ? GPU_HOPPER_SUM_BYTES : 0) +
               slot * GPU_HOPPER_BATCH * 128 * READ_BYTES;
    }
    u8 *input(int slot) const {
        return memory + arguments.input_at + slot * Tile::ROWS * ROW_BYTES;
    }
    u8 *filters(int slot) const { return memory + arguments.filters_at + slot * FILTER_BYTES; }
    float *coefficients() const { return (float *)(memory + arguments.coefficients_at); }
};

#include "cuda/kernels/hopper_prologue.cuh"

#include "cuda/kernels/hopper_epilogue.cuh"

inline void fetch_input(const Block &block, Ring &ring, const Tile &tile, int slab, int tap) {
    Barriers &barriers = block.barriers();
    barriers.empty[ring.slot].wait(ring.lap ^ 1);
    barriers.landed[ring.slot].arrive_expecting(Tile::BYTES);
    const gpu_tensor_map &input = block.arguments.maps[block.is_added(slab)][0];
    tile.copy(block.input(ring.slot), input, block.channel_of(slab), tap,
              barriers.landed[ring.slot]);
    ring.next();
}

inline void fetch_filters(const Block &block, Ring &ring, int slab, int tap) {
    const gpu_product_arguments &arguments = block.arguments;
    Barrier &landed = block.barriers().filters_landed[ring.slot];
    const gpu_tensor_map &filters = arguments.maps[block.is_added(slab)][1];
    u8 *to = block.filters(ring.slot);
    block.barriers().filters_empty[ring.slot].wait(ring.lap ^ 1);
    landed.arrive_expecting(FILTER_BYTES);
    if (IS_TRANSPOSED) {
        UNROLLED (int column = 0; column < WIDTH; column += 64)
            copy_box(to + column * ROW_BYTES, filters, block.left + column,
                     arguments.taps - 1 - tap, block.channel_of(slab), 0, landed);
    } else {
        copy_box(to, filters, block.channel_of(slab), tap, block.left, 0, landed);
    }
    ring.next();
}

inline void fetch(const Block &block) {
    const gpu_product_arguments &arguments = block.arguments;
    Ring inputs = {arguments.input_stages}, filters = {arguments.filter_stages};
    // A shared slab is asked for one ahead, at the first tap where that cannot hold the filters up.
    const int early_tap = inputs.size > 2 ? 0 : min(filters.size, Tile::TAPS - 1);
    if (SHARES_SLAB) fetch_input(block, inputs, block.tile(0), 0, 0);
    ROLLED (int turn = 0; turn < block.turns; turn++) {
        const Tile tile = block.tile(turn);
        ROLLED (int slab = 0; slab < block.slabs(); slab++) {
            ROLLED (int tap = 0; tap < arguments.taps; tap++) {
                if (!SHARES_SLAB) fetch_input(block, inputs, tile, slab, tap);
                if (!arguments.keeps_filters || turn == 0) fetch_filters(block, filters, slab, tap);
                if (!SHARES_SLAB || tap != early_tap) continue;
                const bool is_last = slab + 1 == arguments.slabs;
                if (turn + is_last < block.turns)
                    fetch_input(block, inputs, block.tile(turn + is_last), is_last ? 0 : slab + 1,
                                0);
            }
        }
    }
}

inline void run_prologue_on(const Block &block, const Tile &tile, int slab, int slot) {
    const gpu_product_arguments &arguments = block.arguments;
    const int channel = slab * 64 + lane() % 8 * V;
    const bool has_channel = channel < arguments.depth;
    PrologueBatch<0, PROLOGUE_STEPS> batch(tile, block.input(slot));
    prologue::Sweep sweep(arguments.prologue, block.coefficients() + (has_channel ? channel : 0),
                          arguments.depth);
    batch.run(sweep, has_channel);
    fence_async();
    block.barriers().ready[slot].arrive_as_warp();
    // The blocks that share these rows take turns to store the prologue's result.
    T *kept = (T *)arguments.prologue.data[IS_KEPT ? prologue::LINK : 0] + channel;
    if (IS_KEPT && slab % arguments.across == block.left / WIDTH)
        batch.keep(tile, kept, arguments.depth, has_channel);
}

// A thread meets other channels in every slab, so their coefficients wait in shared memory.
inline void run_prologue(const Block &block) {
    constexpr int THREADS = PROLOGUE_WARPS * 32;
    const gpu_product_arguments &arguments = block.arguments;
    ROLLED (int channel = (threadIdx.x - 32) * V; channel < arguments.depth; channel += THREADS * V)
        prologue::Sweep(arguments.prologue, channel)
            .save(block.coefficients() + channel, arguments.depth);
    sync_among<2, THREADS>();
    Ring ring = {arguments.input_stages};
    ROLLED (int turn = 0; turn < block.turns; turn++) {
        ROLLED (int slab = 0; slab < block.slabs(); slab++, ring.next()) {
            block.barriers().landed[ring.slot].wait(ring.lap);
            if (block.is_added(slab)) block.barriers().ready[ring.slot].arrive_as_warp();
            else run_prologue_on(block, block.tile(turn), slab, ring.slot);
        }
    }
}

// Unrolling the taps takes a third of the compiler's time, and wide products hide a loop's work.
constexpr int TAPS_UNROLLED = COLUMNS < 128 ? Tile::TAPS : 1;

struct Multiplier {
    const Block &block;
    const int half;
    Ring inputs = {block.arguments.input_stages}, filters = {block.arguments.filter_stages};
    Accumulator<T, COLUMNS> product;

    // A buffer is released when the products after those that read it have been started.
    void multiply(int turn, int steps, bool adds) {
        const bool streams_filters = !block.arguments.keeps_filters;
        Barriers &barriers = block.barriers();
        int last_input = 0, last_filters = 0;
        ROLLED (int step = 0; step < steps; step++, inputs.next()) {
            (HAS_PROLOGUE ? barriers.ready : barriers.landed)[inputs.slot].wait(inputs.lap);
#pragma unroll TAPS_UNROLLED
            for (int tap = 0; tap < Tile::TAPS; tap++, filters.next()) {
                if (streams_filters || turn == 0)
                    barriers.filters_landed[filters.slot].wait(filters.lap);
                const unsigned a = shared_address(block.input(inputs.slot)) +
                                   Tile::first_row(block.arguments.tile, half, tap) * ROW_BYTES;
                const unsigned b = shared_address(block.filters(filters.slot));
                begin_products();
                UNROLLED (int i = 0; i < DEPTH / 16; i++)
                    product.multiply<false, IS_TRANSPOSED>(describe<false>(a, i, Tile::PITCH),
                                                           describe<IS_TRANSPOSED>(b, i),
                                                           adds || step + tap + i > 0);
                commit_products();
                wait_for_products<1>();
                if (streams_filters && step + tap > 0)
                    barriers.filters_empty[last_filters].arrive_as_warp();
                if (tap == 0 && step > 0) barriers.empty[last_input].arrive_as_warp();
                last_filters = filters.slot;
            }
            last_input = inputs.slot;
        }
        product.settle();
        if (streams_filters) barriers.filters_empty[last_filters].arrive_as_warp();
        barriers.empty[last_input].arrive_as_warp();
    }

    void run() {
        const gpu_product_arguments &arguments = block.arguments;
        const float factor = ADDS_PRODUCT && arguments.factor ? *arguments.factor : 1;
        ROLLED (int turn = 0; turn < block.turns; turn++) {
            multiply(turn, arguments.slabs * (arguments.taps / Tile::TAPS), false);
            if (ADDS_PRODUCT) {
                for (float &sum : product.sums) sum *= factor;
                multiply(turn, arguments.added_slabs, true);
            }
            block.barriers().drained[half].wait(~turn & 1);
            product.store(block.product(half));
            block.barriers().filled[half].arrive_as_warp();
        }
    }
};

// The epilogue gets the registers that the other roles can spare.
constexpr int THREADS = (FRONT_WARPS + 12) * 32, REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int PRODUCT_REGISTERS = COLUMNS / 2 + 32;
constexpr int FRONT_REGISTERS = !HAS_PROLOGUE ? 56 : COLUMNS <= 64 ? 96 : BY_IMAGE ? 72 : 80;
constexpr int SPARE_REGISTERS =
    THREADS / 128 * REGISTERS - FRONT_WARPS / 4 * FRONT_REGISTERS - 2 * PRODUCT_REGISTERS;

KERNEL __launch_bounds__(THREADS, 1) convolve(IN_PLACE gpu_product_arguments arguments) {
    extern __shared__ __align__(1024) u8 memory[];
    const Block block(arguments, memory);
    Barriers &barriers = block.barriers();
    if (const int i = threadIdx.x; i < GPU_HOPPER_STAGES) {
        barriers.empty[i].init(8), barriers.landed[i].init(1);
        barriers.ready[i].init(PROLOGUE_WARPS);
        barriers.filters_empty[i].init(8), barriers.filters_landed[i].init(1);
        if (i < 2) barriers.filled[i].init(4), barriers.drained[i].init(4);
    }
    fence_async();
    __syncthreads();
    const int warp = warp_index();
    if (warp < FRONT_WARPS) {
        trade_registers<REGISTERS, FRONT_REGISTERS>();
        if (threadIdx.x == 0) fetch(block);
        if (HAS_PROLOGUE && warp > 0) run_prologue(block);
    } else if (warp < FRONT_WARPS + 8) {
        trade_registers<REGISTERS, PRODUCT_REGISTERS>();
        Multiplier{block, (warp - FRONT_WARPS) / 4}.run();
    } else {
        trade_registers<REGISTERS, (SPARE_REGISTERS < 240 ? SPARE_REGISTERS : 240)>();
        Epilogue(block).run();
    }
}
