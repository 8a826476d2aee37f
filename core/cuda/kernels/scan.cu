// Running sums along the middle dimension of [outer, length, inner]. scan.c defines the dtypes X, Y
// and Sum, and how many of a warp's lanes lie ALONG a row; the others take neighbouring rows.
//
// threadIdx.x is the lane, y runs along the length and z over further rows. A warp takes a stretch
// of a tile in EACH turns, so that its lanes read neighbouring memory whatever the length is. A
// block carries its total from tile to tile. A length that would leave the card idle is cut into
// segments, whose totals a first launch finds.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

constexpr int EACH = GPU_SCAN_EACH, ACROSS = 32 / ALONG;

// The sum of `own` over this lane and those before it in its row.
inline Sum sum_so_far(Sum own) {
    UNROLLED (int gap = ACROSS; gap < 32; gap *= 2) {
        const Sum other = __shfl_up_sync(~0u, own, gap);
        if (threadIdx.x >= gap) own += other;
    }
    return own;
}

inline Sum of_last_lane(Sum own) {
    return ALONG == 1 ? own : __shfl_sync(~0u, own, 32 - ACROSS + threadIdx.x % ACROSS);
}

// The sum of the totals of the row's warps before this one, and that of all.
inline Sum sum_before(Sum of_warp, Sum &of_all) {
    __shared__ Sum totals[GPU_SCAN_WARPS][ACROSS];
    of_all = of_warp;
    if (blockDim.y == 1) return 0;
    Sum(*of_row)[ACROSS] = totals + threadIdx.z * blockDim.y;
    __syncthreads();
    if (threadIdx.x < ACROSS) of_row[threadIdx.y][threadIdx.x] = of_warp;
    __syncthreads();
    Sum before = of_all = 0;
    for (int warp = 0; warp < blockDim.y; warp++) {
        if (warp == threadIdx.y) before = of_all;
        of_all += of_row[warp][threadIdx.x % ACROSS];
    }
    return before;
}

inline Sum sum_of_row(Sum own) {
    Sum of_all;
    sum_before(of_last_lane(sum_so_far(own)), of_all);
    return of_all;
}

// A thread's view of its segment. Threads past the last row follow that one, and write nothing.
struct Segment {
    i64 origin, step, start, end;
    unsigned number;
    bool exists;
    Sum *totals;

    explicit Segment(const gpu_scan_arguments &arguments) {
        const i64 length = arguments.length, inner = arguments.inner;
        const unsigned segments = arguments.segments;
        i64 row = ((i64)(blockIdx.x / segments) * blockDim.z + threadIdx.z) * ACROSS +
                  threadIdx.x % ACROSS;
        exists = row < arguments.rows, row = min(row, arguments.rows - 1);
        step = arguments.is_reversed ? -inner : inner;
        origin = (row / inner * length + (step < 0 ? length - 1 : 0)) * inner + row % inner;
        number = blockIdx.x % segments;
        start = number * arguments.segment, end = min(start + arguments.segment, length);
        totals = (Sum *)arguments.totals + row * segments;
    }

    static int tile_length() { return blockDim.y * EACH * ALONG; }
    static int place(int i) { return (threadIdx.y * EACH + i) * ALONG + threadIdx.x / ACROSS; }
    int left(i64 tile) const { return min(end - tile, (i64)tile_length()); }
    i64 offset(i64 tile, int i) const {
        return origin + (tile + place(0)) * step + i * ALONG * step;
    }

    void read(const X *x, i64 tile, Sum *terms) const {
        Pack<X, 1> own[EACH] = {};
        UNROLLED (int i = 0; i < EACH; i++)
            if (place(i) < left(tile)) own[i] = Pack<X, 1>::load(x + offset(tile, i));
        UNROLLED (int i = 0; i < EACH; i++) terms[i] = own[i][0];
    }
};

KERNEL total(const gpu_scan_arguments arguments) {
    const Segment self(arguments);
    Sum sum = 0;
    for (i64 tile = self.start; tile < self.end; tile += self.tile_length()) {
        Sum terms[EACH];
        self.read((const X *)arguments.x, tile, terms);
        UNROLLED (int i = 1; i < EACH; i++) terms[0] += terms[i];
        sum += terms[0];
    }
    sum = sum_of_row(sum);
    if (self.exists && self.place(0) == 0) self.totals[self.number] = sum;
}

KERNEL scan(const gpu_scan_arguments arguments) {
    const Segment self(arguments);
    Sum carried = 0;
    if (self.number > 0) {
        for (int i = threadIdx.y * ALONG + threadIdx.x / ACROSS; i < self.number;
             i += blockDim.y * ALONG)
            carried += self.totals[i];
        carried = sum_of_row(carried);
    }
    for (i64 tile = self.start; tile < self.end; tile += self.tile_length()) {
        Sum sums[EACH], of_warp = 0, of_tile;
        self.read((const X *)arguments.x, tile, sums);
        UNROLLED (int i = 0; i < EACH; i++) {
            const Sum so_far = sum_so_far(sums[i]);
            sums[i] = of_warp + so_far, of_warp += of_last_lane(so_far);
        }
        const Sum before = carried + sum_before(of_warp, of_tile);
        UNROLLED (int i = 0; i < EACH; i++)
            if (self.exists && self.place(i) < self.left(tile))
                write_one((Y *)arguments.y + self.offset(tile, i), before + sums[i]);
        carried += of_tile;
    }
}
