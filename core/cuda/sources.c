// Embeds what NVRTC compiles, so that the plug-in needs no other file.
#include "base/cache.h"
#include "cuda/gpu.h"

#define SOURCES(X) \
    X(scalar, "tensor/scalar.h") \
    X(view, "tensor/resample.h") \
    X(rule, "optim/rule.h") \
    X(arguments, "cuda/kernels/arguments.h") \
    X(pack, "cuda/kernels/pack.cuh") \
    X(functions, "cuda/kernels/functions.cuh") \
    X(coordinates, "cuda/kernels/coordinates.cuh") \
    X(operands, "cuda/kernels/operands.cuh") \
    X(rows, "cuda/kernels/rows.cu") \
    X(sweep, "cuda/kernels/sweep.cu") \
    X(attached, "cuda/kernels/attached.cuh") \
    X(shares, "cuda/kernels/shares.cuh") \
    X(mma, "cuda/kernels/mma.cuh") \
    X(product, "cuda/kernels/product.cuh") \
    X(ampere, "cuda/kernels/ampere.cu") \
    X(wgmma, "cuda/kernels/wgmma.cuh") \
    X(hopper_tiles, "cuda/kernels/hopper_tiles.cuh") \
    X(hopper_prologue, "cuda/kernels/hopper_prologue.cuh") \
    X(hopper_epilogue, "cuda/kernels/hopper_epilogue.cuh") \
    X(hopper_filter, "cuda/kernels/hopper_filter.cu") \
    X(hopper, "cuda/kernels/hopper.cu") \
    X(attention, "cuda/kernels/attention.cu") \
    X(direct, "cuda/kernels/direct.cu") \
    X(depthwise, "cuda/kernels/depthwise.cu") \
    X(grouped, "cuda/kernels/grouped.cu") \
    X(pool, "cuda/kernels/pool.cu") \
    X(lrn, "cuda/kernels/lrn.cu") \
    X(gather, "cuda/kernels/gather.cu") \
    X(entries, "cuda/kernels/entries.cuh") \
    X(digits, "cuda/kernels/digits.cuh") \
    X(select, "cuda/kernels/select.cuh") \
    X(sort, "cuda/kernels/sort.cu") \
    X(cutoff, "cuda/kernels/cutoff.cuh") \
    X(radix, "cuda/kernels/radix.cu") \
    X(scan, "cuda/kernels/scan.cu") \
    X(resample, "cuda/kernels/resample.cu") \
    X(update, "cuda/kernels/update.cu")

#define EMBED(name, path) \
    __asm__(".pushsection .rodata\n" #name "_text: .incbin \"core/" path \
            "\"\n.byte 0\n.popsection"); \
    extern const char name##_text[] __attribute__((visibility("hidden")));
SOURCES(EMBED)

#define NAME(name, path) path,
#define TEXT(name, path) name##_text,
const char *const gpu_source_names[] = {SOURCES(NAME)};
const char *const gpu_source_texts[] = {SOURCES(TEXT)};
const int gpu_source_count = DNN_COUNT(gpu_source_names);

uint64_t gpu_source_hash(void) {
    static uint64_t hash;
    if (hash != 0) return hash;
    for (int i = 0; i < gpu_source_count; i++)
        hash = dnn_hash(gpu_source_texts[i], strlen(gpu_source_texts[i]), hash);
    return hash;
}
