// Runs a prologue on a slab in shared memory, in place, for both of Hopper's kernels. The warps
// from 1 to PROLOGUE_WARPS share the slab, and a thread keeps the same eight channels in every row.
#pragma once

constexpr int V = 8, STEP_ROWS = 4 * PROLOGUE_WARPS;
typedef Pack<T, V> Chunk;

// A warp's rows in STEPS steps from FIRST on. Shared memory is slow beside the tensor cores, so all
// of their loads go first.
template <int FIRST, int STEPS> struct PrologueBatch {
    static_assert(STEPS <= 8 && STEP_ROWS % 8 == 4);
    const int top = (threadIdx.x / 32 - 1) * 4;
    const int row = top + (FIRST + lane() / 4) * STEP_ROWS + lane() % 4; // which this lane locates
    u8 *slab;
    int place;
    Chunk chunks[STEPS];

    T *at(int step) const {
        const int own = in_panel(top + lane() / 8, lane() % 8) ^ (FIRST + step) % 2 * 64;
        return (T *)(slab + own + (FIRST + step) * STEP_ROWS * ROW_BYTES);
    }

    PrologueBatch(const Tile &tile, u8 *given) : slab(given) {
        UNROLLED (int step = 0; step < STEPS; step++) {
            const int first = (FIRST + step) * STEP_ROWS;
            if (first + STEP_ROWS <= Tile::ROWS || first + top < Tile::ROWS)
                chunks[step] = Chunk::load(at(step));
        }
        place = row < Tile::ROWS ? tile.input_row(row) : -1;
    }

    // Padding stays zero, which the prologue's value at zero is not.
    void run(prologue::Sweep &sweep, bool has_channel) {
        const unsigned located = __ballot_sync(~0u, place >= 0) >> lane() / 8;
        UNROLLED (int step = 0; step < STEPS; step++) {
            float values[V];
            EACH_LANE (i) values[i] = chunks[step][i];
            sweep.apply(values);
            chunks[step] = Chunk::of(values);
            if (has_channel && located >> 4 * step & 1) chunks[step].store(at(step));
        }
    }

    // Stores the results in the tile's middle to the thread's channels of a tensor.
    void keep(const Tile &tile, T *kept, int pitch, bool has_channel) const {
        UNROLLED (int step = 0; step < STEPS; step++) {
            const int to = __shfl_sync(~0u, tile.is_own(row) ? place : -1, 4 * step + lane() / 8);
            if (to >= 0 && has_channel) chunks[step].store(kept + (i64)to * pitch);
        }
    }
};

constexpr int PROLOGUE_STEPS = (Tile::ROWS + STEP_ROWS - 1) / STEP_ROWS;

// Takes the steps from FIRST on in equal batches.
template <int FIRST = 0>
void run_prologue_on(const Tile &tile, u8 *slab, prologue::Sweep &sweep, bool has_channel) {
    constexpr int LEFT = PROLOGUE_STEPS - FIRST, BATCHES = (LEFT + 7) / 8;
    constexpr int STEPS = (LEFT + BATCHES - 1) / BATCHES;
    PrologueBatch<FIRST, STEPS>(tile, slab).run(sweep, has_channel);
    if constexpr (STEPS < LEFT) run_prologue_on<FIRST + STEPS>(tile, slab, sweep, has_channel);
}
