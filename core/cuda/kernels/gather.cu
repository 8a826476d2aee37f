// The kernels that move slices of [outer, places, inner] by their indices: gather; scatter, which
// is its gradient; and blend. A thread takes V elements of one slice, of which there are VECTORS.
// gather.c defines those and the dtype T.
#include "cuda/kernels/arguments.h"
#include "cuda/kernels/pack.cuh"

typedef Pack<T, V> Vector;

// A thread's vector, in a tensor [outer, picks, inner].
struct Item {
    const gpu_gather_arguments &arguments;
    i64 outer, pick, within;

    Item(const gpu_gather_arguments &given, i64 picks) : arguments(given) {
        const i64 slice = thread_item() / VECTORS;
        outer = slice / picks, pick = slice - outer * picks;
        within = thread_item() % VECTORS;
    }

    // The place, from 0, that an entry of the indices names.
    i64 place(i64 entry) const {
        const i64 index = ((const int *)arguments.operands.data[1])[entry];
        return min(max(index, 1ll), arguments.places) - 1;
    }

    // The same vector of another slice, in an operand that has `slices` of them.
    T *at(int operand, i64 slices, i64 slice) const {
        return (T *)arguments.operands.data[operand] +
               ((outer * slices + slice) * VECTORS + within) * V;
    }
};

KERNEL gather(IN_PLACE gpu_gather_arguments arguments) {
    if (thread_item() >= arguments.operands.items) return;
    const Item self(arguments, arguments.picks);
    Vector::load(self.at(0, arguments.places, self.place(self.pick)))
        .store(self.at(2, arguments.picks, self.pick));
}

// A thread of a scatter, which goes through the picks in the order of their places.
struct Scatterer : Item {
    using Item::Item;
    float sums[V] = {};

    i64 pick_at(i64 i) const { return arguments.order ? arguments.order[i] - 1 : i; }
    i64 place_at(i64 i) const { return place(pick_at(i)); }

    float *bundle(i64 number) const {
        const i64 slice = outer * (arguments.picks / GPU_BUNDLE) + number;
        return arguments.bundles + (slice * VECTORS + within) * V;
    }

    template <class Terms> void add(const Terms &terms) {
        UNROLLED (int v = 0; v < V; v++) sums[v] += terms[v];
    }

    void add_picks(i64 first, i64 end) {
        _Pragma("unroll 4") for (i64 i = first; i < end; i++)
            add(Vector::load(at(0, arguments.picks, pick_at(i))));
    }

    // Where the picks of a place end. Steps double until they leave it, and then halve.
    i64 end_of(i64 own) const {
        auto is_own = [&](i64 i) { return i < arguments.picks && place_at(i) == own; };
        i64 last = pick, step = 1;
        for (; is_own(last + step); step *= 2) last += step;
        for (step /= 2; step > 0; step /= 2)
            if (is_own(last + step)) last += step;
        return last + 1;
    }
};

// Sums the bundles whose picks all have one place, so that a popular place is not one thread's
// work.
KERNEL sum_bundles(IN_PLACE gpu_gather_arguments arguments) {
    if (thread_item() >= arguments.operands.items) return;
    Scatterer self(arguments, arguments.picks / GPU_BUNDLE);
    const i64 first = self.pick * GPU_BUNDLE;
    if (self.place_at(first) != self.place_at(first + GPU_BUNDLE - 1)) return;
    self.add_picks(first, first + GPU_BUNDLE);
    Pack<f32, V>::of(self.sums).store(self.bundle(self.pick));
}

// The thread of a place's first pick adds up its picks and bundles, so the sums need no atomics.
// Places that nothing picks have been cleared.
KERNEL scatter(IN_PLACE gpu_gather_arguments arguments) {
    if (thread_item() >= arguments.operands.items) return;
    Scatterer self(arguments, arguments.picks);
    const i64 own = self.place_at(self.pick);
    if (!arguments.order)
        return Vector::load(self.at(0, arguments.picks, self.pick))
            .store(self.at(2, arguments.places, own));
    if (self.pick > 0 && self.place_at(self.pick - 1) == own) return;
    const i64 end = self.end_of(own);
    const i64 first_bundle = (self.pick + GPU_BUNDLE - 1) / GPU_BUNDLE,
              end_bundle = end / GPU_BUNDLE;
    if (arguments.bundles && first_bundle < end_bundle) {
        self.add_picks(self.pick, first_bundle * GPU_BUNDLE);
        _Pragma("unroll 8") for (i64 number = first_bundle; number < end_bundle; number++)
            self.add(Pack<f32, V>::load(self.bundle(number)));
        self.add_picks(end_bundle * GPU_BUNDLE, end);
    } else {
        self.add_picks(self.pick, end);
    }
    Vector::of(self.sums).store(self.at(2, arguments.places, own));
}

KERNEL blend(IN_PLACE gpu_gather_arguments arguments) {
    if (thread_item() >= arguments.operands.items) return;
    const Item self(arguments, arguments.picks);
    float sums[V] = {};
    _Pragma("unroll 2") for (int i = 0; i < arguments.terms; i++) {
        const i64 entry = self.pick * arguments.terms + i;
        const float weight = ((const float *)arguments.operands.data[2])[entry];
        const Vector term = Vector::load(self.at(0, arguments.places, self.place(entry)));
        if (weight != 0)
            UNROLLED (int v = 0; v < V; v++) sums[v] += weight * term[v];
    }
    Vector::of(sums).store(self.at(3, arguments.picks, self.pick));
}
