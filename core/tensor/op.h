// The primitives: everything that a backend has to compute.
#pragma once

#include "tensor/tensor.h"

// Operands are listed inputs first. Those of all but sweep and matmul are dense. One with a
// question mark may have no storage.
typedef enum {
    DNN_SWEEP,          // any number; see sweep.h
    DNN_MATMUL,         // a [B, M, K], b [B, K, N] -> c [B, M, N]; a and b may be transposed
    DNN_MATMUL_SUM,     // a, b -> c, and then a2, b2, factor?: c = a b * factor + a2 b2
    DNN_CONV,           // x, w -> y
    DNN_CONV_DATA,      // dy, w -> dx
    DNN_CONV_FILTER,    // x, dy -> dw
    DNN_ATTENTION,      // qkv, bias? -> y, statistics; see dnn_attention_roles
    DNN_ATTENTION_GRAD, // qkv, bias?, y, statistics, dy -> d_qkv, and d_scores if it is listed
    DNN_MAX_POOL,       // x, signs? -> y, places; see dnn_pool_roles
    DNN_MAX_POOL_GRAD,  // dy, places, x?, slope?, offset? -> dx
    DNN_AVG_POOL,       // x -> y
    DNN_AVG_POOL_GRAD,  // dy -> dx
    DNN_LRN,            // x -> y
    DNN_LRN_GRAD,       // x, dy -> dx
    DNN_GATHER,         // x [A, N, B], indices [M] -> y [A, M, B]; indices are 1-based and clamped
    DNN_SCATTER,        // y [A, M, B], indices [M] -> x [A, N, B], summing in a fixed order
    DNN_BLEND,      // x [A, N, B], indices and f32 or f64 weights [M, K] -> y [A, M, B], sums of K
    DNN_SORT,       // x [A, N, B] -> the 1-based places [A, M, B] of the first M in a stable order
    DNN_SCAN,       // x [A, N, B] -> its running sums along N, which may have another dtype
    DNN_RESAMPLE,   // u8 or f32 pixels, views [N, ...] -> f32 y [N, C, H, W]; see resample.h
    DNN_UPDATE,     // see optim/update.h
    DNN_ALL_REDUCE, // any number of terms -> the sum of each over the ranks
    DNN_OP_KINDS
} dnn_op_kind;

// Of a convolution or a pool. Each pair is height, then width.
typedef struct {
    int size[2], stride[2], dilation[2], pad_before[2], pad_after[2];
    int groups;
    int count_pad; // whether padding counts in an average
} dnn_window;

typedef struct {
    int heads;
    double scale;
    bool is_causal;
} dnn_attention;

// y = x * (k + alpha / size * sum of x^2 over `size` neighbouring channels) ^ -beta
typedef struct {
    int size;
    double alpha, beta, k;
} dnn_lrn;

typedef struct {
    double fill;
    bool is_shared; // the pixels are one image [1, C, H, W], which every view reads
} dnn_resample;

enum { DNN_KERNEL_NAME = 48 };

// How a backend is to choose among its kernels.
typedef struct {
    bool tune;                    // the op will run many times, so timing the alternatives pays
    bool deterministic;           // a kernel whose sums vary between runs is not even a last resort
    size_t workspace;             // the bytes that a kernel may use as a matter of course
    size_t spare_workspace;       // and those that it may use if that makes it clearly faster
    char kernel[DNN_KERNEL_NAME]; // the name or first words of the one to take, where it applies
} dnn_wishes;

typedef struct {
    dnn_op_kind kind;
    int count;
    dnn_tensor *operands;
    bool tf32;        // f32 products may round their inputs to 10 bits
    bool is_reversed; // a sort descends, and a scan starts from the end
    bool is_distinct; // no two of a scatter's indices are equal
    dnn_wishes wishes;
    dnn_window window;
    dnn_attention attention;
    dnn_lrn lrn;
    dnn_resample resample;
    struct dnn_sweep *sweep;
    struct dnn_update *update;
} dnn_op;

static inline bool dnn_is_conv(const dnn_op *op) {
    return op->kind == DNN_CONV || op->kind == DNN_CONV_DATA || op->kind == DNN_CONV_FILTER;
}

static inline bool dnn_is_product(const dnn_op *op) {
    return op->kind == DNN_MATMUL || op->kind == DNN_MATMUL_SUM || dnn_is_conv(op);
}

static inline bool dnn_is_attention(const dnn_op *op) {
    return op->kind == DNN_ATTENTION || op->kind == DNN_ATTENTION_GRAD;
}

// A convolution's three tensors by role, whichever of them is the result.
typedef struct {
    const dnn_tensor *x, *w, *y;
} dnn_conv_roles;

static inline dnn_conv_roles dnn_conv_operands(const dnn_op *op) {
    const dnn_tensor *t = op->operands;
    if (op->kind == DNN_CONV_DATA) return (dnn_conv_roles){&t[2], &t[1], &t[0]};
    if (op->kind == DNN_CONV_FILTER) return (dnn_conv_roles){&t[0], &t[2], &t[1]};
    return (dnn_conv_roles){&t[0], &t[1], &t[2]};
}

// Attention's tensors by role, or NULL. qkv is [N, tokens, 3 * heads * features], and y a third of
// that. The f32 bias is [period, heads, tokens, tokens] with any strides, where any size may be 1,
// and it repeats along N. The f32 statistics [N, heads, tokens] are the logarithms of the softmax's
// denominators. d_scores is [N * heads, tokens, tokens rounded up to 8].
typedef struct {
    const dnn_tensor *qkv, *bias, *y, *statistics, *dy, *d_qkv, *d_scores;
    int64_t sequences, tokens, heads, features;
} dnn_attention_roles;

static inline dnn_attention_roles dnn_attention_operands(const dnn_op *op) {
    const dnn_tensor *t = op->operands;
    bool is_backward = op->kind == DNN_ATTENTION_GRAD;
    return (dnn_attention_roles){.qkv = &t[0],
                                 .bias = t[1].rank > 0 ? &t[1] : NULL,
                                 .y = &t[2],
                                 .statistics = &t[3],
                                 .dy = is_backward ? &t[4] : NULL,
                                 .d_qkv = is_backward ? &t[5] : NULL,
                                 .d_scores = op->count > 6 ? &t[6] : NULL,
                                 .sequences = t->shape[0],
                                 .tokens = t->shape[1],
                                 .heads = op->attention.heads,
                                 .features = t->shape[2] / 3 / op->attention.heads};
}

// A pool's tensors by role. `x` and `y` are the gradients in a backward op. The vectors have an f32
// or f64 for each channel, and let a max pool stand before the batch norm that it follows.
typedef struct {
    bool is_backward;
    const dnn_tensor *x, *y;
    const dnn_tensor *places;               // of each maximum in its window: u8 or i32
    const void *signs;                      // 1 or -1: the maximum is taken of x * sign
    const void *forward_x, *slope, *offset; // x * slope + offset is subtracted from dx
} dnn_pool_roles;

static inline dnn_pool_roles dnn_pool_operands(const dnn_op *op) {
    const dnn_tensor *t = op->operands;
    switch (op->kind) {
    case DNN_MAX_POOL:
        return (dnn_pool_roles){
            .x = &t[0], .signs = dnn_tensor_data(&t[1]), .y = &t[2], .places = &t[3]};
    case DNN_MAX_POOL_GRAD:
        return (dnn_pool_roles){.is_backward = true,
                                .y = &t[0],
                                .places = &t[1],
                                .forward_x = dnn_tensor_data(&t[2]),
                                .slope = dnn_tensor_data(&t[3]),
                                .offset = dnn_tensor_data(&t[4]),
                                .x = &t[5]};
    case DNN_AVG_POOL: return (dnn_pool_roles){.x = &t[0], .y = &t[1]};
    default: return (dnn_pool_roles){.is_backward = true, .y = &t[0], .x = &t[1]};
    }
}

// Whether the matrices of a matmul's input lie column by column.
static inline bool dnn_is_transposed(const dnn_tensor *matrix) {
    return matrix->shape[2] > 1 && matrix->stride[2] != 1;
}

// The distance between rows, or between columns if it is transposed.
static inline int64_t dnn_leading_stride(const dnn_tensor *matrix) {
    if (dnn_is_transposed(matrix)) return matrix->stride[2];
    return matrix->shape[1] > 1 ? matrix->stride[1] : matrix->shape[2];
}
