// cuDNN's fused attention, without a bias or a mask. It recognises these very series of operations,
// and compiles a kernel for each at run time.
#include "cuda/cudnn_engines.h"

// The ids of tensors. SCALE and ONE lie on the host, and the last two in the workspace.
enum { Q = 1, K, V, Y, STATISTICS, SCALE, ONE, DY, DQ, DK, DV, ROW_DOTS, DQ_SUMS, VIRTUAL };

typedef struct {
    int64_t sizes[4], strides[4];
} layout;

// The first failure makes all later operations do nothing, so that they can be nested.
typedef struct {
    dnn_attention_roles t;
    descriptor_set *scaffold;
    operation_list *out;
    int64_t virtuals;
    dnn_status status;
} builder;

#define BUILD(self, type, out, ...) \
    ((self)->status = \
         (self)->status ? (self)->status : MAKE((self)->scaffold, type, out, __VA_ARGS__))
#define APPEND(self, type, ...) \
    BUILD(self, OPERATION_##type, &(self)->out->operations[(self)->out->count++], __VA_ARGS__)
#define IN_FLOAT(name) VALUES(name, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT})

static layout dense(const builder *self, int64_t rows, int64_t columns) {
    int64_t size = rows * columns;
    return (layout){{self->t.sequences, self->t.heads, rows, columns},
                    {self->t.heads * size, size, columns, 1}};
}

// One of the parts of [N, tokens, parts, heads, features].
static layout by_token(const builder *self, int parts) {
    const dnn_attention_roles *t = &self->t;
    int64_t pitch = parts * t->heads * t->features;
    return (layout){{t->sequences, t->heads, t->tokens, t->features},
                    {t->tokens * pitch, t->features, pitch, 1}};
}

static layout transposed(layout of) {
    return (layout){{of.sizes[0], of.sizes[1], of.sizes[3], of.sizes[2]},
                    {of.strides[0], of.strides[1], of.strides[3], of.strides[2]}};
}

static descriptor tensor(builder *self, int64_t id, cudnnDataType_t type, layout shape) {
    const bool is_virtual = id == VIRTUAL, is_on_host = id == SCALE || id == ONE;
    descriptor made = NULL;
    if (is_virtual) id += self->virtuals++;
    BUILD(self, TENSOR, &made, VALUES(TENSOR_DATA_TYPE, DATA_TYPE, 1, &type),
          VALUES(TENSOR_DIMENSIONS, INT64, 4, shape.sizes),
          VALUES(TENSOR_STRIDES, INT64, 4, shape.strides), VALUES(TENSOR_UNIQUE_ID, INT64, 1, &id),
          VALUES(TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){16}),
          VALUES(TENSOR_IS_VIRTUAL, BOOLEAN, 1, &is_virtual),
          VALUES(TENSOR_IS_BY_VALUE, BOOLEAN, 1, &is_on_host));
    return made;
}

static descriptor narrow(builder *self, int id, layout shape) {
    bool is_f16 = self->t.qkv->dtype == DNN_F16;
    return tensor(self, id, is_f16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16, shape);
}

static descriptor wide(builder *self, int id, layout shape) {
    return tensor(self, id, CUDNN_DATA_FLOAT, shape);
}

static layout square(const builder *self) { return dense(self, self->t.tokens, self->t.tokens); }
static descriptor scores(builder *self) { return wide(self, VIRTUAL, square(self)); }

static descriptor per_row(builder *self, int id) {
    return wide(self, id, dense(self, self->t.tokens, 1));
}

static descriptor scalar(builder *self, int id) {
    return wide(self, id, (layout){{1, 1, 1, 1}, {1, 1, 1, 1}});
}

// Each of these appends an operation and returns its result.

static descriptor matmul(builder *self, descriptor a, descriptor b, descriptor out) {
    descriptor how = NULL;
    BUILD(self, MATMUL, &how, IN_FLOAT(MATMUL_COMP_TYPE));
    APPEND(self, MATMUL, PART(CUDNN_ATTR_OPERATION_MATMUL_DESC, &how),
           PART(CUDNN_ATTR_OPERATION_MATMUL_ADESC, &a), PART(CUDNN_ATTR_OPERATION_MATMUL_BDESC, &b),
           PART(CUDNN_ATTR_OPERATION_MATMUL_CDESC, &out));
    return out;
}

#define POINTWISE(self, mode, ...) pointwise(self, CUDNN_POINTWISE_##mode, __VA_ARGS__)
static descriptor pointwise(builder *self, cudnnPointwiseMode_t mode, descriptor x, descriptor b,
                            descriptor out) {
    descriptor how = NULL;
    BUILD(self, POINTWISE, &how, VALUES(POINTWISE_MODE, POINTWISE_MODE, 1, &mode),
          IN_FLOAT(POINTWISE_MATH_PREC));
    APPEND(self, POINTWISE, PART(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &how),
           PART(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &x),
           PART(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &out),
           VALUES(OPERATION_POINTWISE_BDESC, BACKEND_DESCRIPTOR, b != NULL, &b)); // or the end
    return out;
}

static descriptor fold_rows(builder *self, cudnnReduceTensorOp_t mode, descriptor x) {
    descriptor how = NULL, out = per_row(self, VIRTUAL);
    BUILD(self, REDUCTION, &how, VALUES(REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, 1, &mode),
          IN_FLOAT(REDUCTION_COMP_TYPE));
    APPEND(self, REDUCTION, PART(CUDNN_ATTR_OPERATION_REDUCTION_DESC, &how),
           PART(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &x),
           PART(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &out));
    return out;
}

static descriptor reshape(builder *self, descriptor x, descriptor out) {
    APPEND(self, RESHAPE, PART(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, &x),
           PART(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, &out));
    return out;
}

static void forward(builder *self) {
    layout packed = by_token(self, 3);
    descriptor s =
        matmul(self, narrow(self, Q, packed), narrow(self, K, transposed(packed)), scores(self));
    s = POINTWISE(self, MUL, s, scalar(self, SCALE), scores(self));
    descriptor most = fold_rows(self, CUDNN_REDUCE_TENSOR_MAX, s);
    descriptor e =
        POINTWISE(self, EXP, POINTWISE(self, SUB, s, most, scores(self)), NULL, scores(self));
    descriptor sum = fold_rows(self, CUDNN_REDUCE_TENSOR_ADD, e);
    descriptor log_sum = POINTWISE(self, LOG, sum, NULL, per_row(self, VIRTUAL));
    POINTWISE(self, ADD, most, log_sum, per_row(self, STATISTICS));
    descriptor p = POINTWISE(self, DIV, e, sum, narrow(self, VIRTUAL, square(self)));
    matmul(self, p, narrow(self, V, packed), narrow(self, Y, by_token(self, 1)));
}

static void backward(builder *self) {
    layout packed = by_token(self, 3), rows = dense(self, self->t.tokens, self->t.features);
    descriptor q = narrow(self, Q, packed), k = narrow(self, K, transposed(packed));
    descriptor v = narrow(self, V, transposed(packed)), dy = narrow(self, DY, by_token(self, 1));
    descriptor scale = scalar(self, SCALE), y = narrow(self, Y, by_token(self, 1));
    descriptor dots = POINTWISE(self, MUL, dy, y, wide(self, VIRTUAL, rows));
    dots = fold_rows(self, CUDNN_REDUCE_TENSOR_ADD, dots);
    dots = POINTWISE(self, MUL, dots, scalar(self, ONE), per_row(self, ROW_DOTS));

    descriptor p = POINTWISE(self, MUL, matmul(self, q, k, scores(self)), scale, scores(self));
    p = POINTWISE(self, SUB, p, per_row(self, STATISTICS), scores(self));
    p = POINTWISE(self, EXP, p, NULL, scores(self));
    descriptor turned = reshape(self, p, narrow(self, VIRTUAL, transposed(square(self))));
    matmul(self, turned, dy, narrow(self, DV, packed));

    descriptor ds = POINTWISE(self, SUB, matmul(self, dy, v, scores(self)), dots, scores(self));
    ds = POINTWISE(self, MUL, POINTWISE(self, MUL, ds, p, scores(self)), scale, scores(self));
    turned = reshape(self, ds, narrow(self, VIRTUAL, transposed(square(self))));
    matmul(self, turned, q, narrow(self, DK, packed));

    k = reshape(self, k, wide(self, VIRTUAL, packed));
    descriptor sums = matmul(self, ds, k, wide(self, DQ_SUMS, rows));
    POINTWISE(self, IDENTITY, sums, NULL, narrow(self, DQ, packed));
}

static dnn_status describe(const cudnn_inquiry *inquiry, descriptor_set *scaffold,
                           operation_list *out) {
    builder self = {dnn_attention_operands(inquiry->op), scaffold, out, 0, DNN_OK};
    if (self.t.dy) backward(&self);
    else forward(&self);
    return self.status;
}

static int64_t dots_bytes(dnn_attention_roles t) {
    return t.dy ? dnn_round_up((int64_t)dnn_tensor_bytes(t.statistics), 256) : 0;
}

static int64_t scratch_bytes(dnn_attention_roles t) {
    return dots_bytes(t) +
           (t.dy ? dnn_round_up(dnn_dtype_bytes(DNN_F32, dnn_tensor_count(t.y)), 256) : 0);
}

// The backward adds to DQ_SUMS in any order, though its engine does not say so. Its later engines
// are all much slower than the first.
static dnn_status list(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    const dnn_op *op = &step->op;
    if (!dnn_is_attention(op) || out->breadth != GPU_ALL) return DNN_OK;
    dnn_attention_roles t = dnn_attention_operands(op);
    if (t.bias || op->attention.is_causal) return DNN_OK;
    cudnn_inquiry inquiry = {.op = op,
                             .family = &gpu_cudnn_attention,
                             .describe = describe,
                             .most_compiled = t.dy ? 1 : 2,
                             .varies = t.dy != NULL,
                             .scratch = (size_t)scratch_bytes(t)};
    return cudnn_inquire(gpu, &inquiry, out);
}

// Unlike a convolution's, these plans refuse an address that their graph does not name.
static dnn_status run(gpu_device *gpu, const dnn_step *step, const gpu_candidate *candidate,
                      void *workspace) {
    static const int64_t ids[] = {Q,  K,  V,  Y,  STATISTICS, SCALE,  ONE,
                                  DY, DQ, DK, DV, ROW_DOTS,   DQ_SUMS};
    dnn_attention_roles t = dnn_attention_operands(&step->op);
    int64_t part = dnn_dtype_bytes(t.qkv->dtype, t.heads * t.features);
    float scale = (float)step->op.attention.scale, one = 1;
    char *qkv = dnn_tensor_data(t.qkv), *scratch = workspace;
    char *d_qkv = t.dy ? dnn_tensor_data(t.d_qkv) : qkv;
    void *data[] = {qkv,
                    qkv + part,
                    qkv + 2 * part,
                    dnn_tensor_data(t.y),
                    dnn_tensor_data(t.statistics),
                    &scale,
                    &one,
                    t.dy ? dnn_tensor_data(t.dy) : NULL,
                    d_qkv,
                    d_qkv + part,
                    d_qkv + 2 * part,
                    scratch,
                    scratch + dots_bytes(t)};
    return cudnn_execute(gpu, candidate, t.dy ? DQ_SUMS : SCALE, ids, data,
                         scratch + scratch_bytes(t));
}

const gpu_family gpu_cudnn_attention = {.name = "cudnn_attention",
                                        .is_library = true,
                                        .list = list,
                                        .run = run,
                                        .release = cudnn_release,
                                        .save = cudnn_save};
