// cuDNN's convolutions, on NHWC tensors with f32 sums. Its best kernels know no groups, so a second
// family runs a few wide groups one after the other, as dense convolutions of strided tensors.
#include "cuda/attached.h"
#include "cuda/cudnn_engines.h"

// The ids of a graph's tensors. Those from CONVOLVED on are virtual: they lie between operations.
enum { X = 1, W, Y, BIAS, RESIDUAL, CONVOLVED, WITH_RESIDUAL, WITH_BIAS };

typedef struct {
    const gpu_bias_epilogue *epilogue; // may be NULL
    int parts;                         // into which it is split between its groups
} variant;

// A part has some of the filters, and some of the channels of every other tensor.
static dnn_status make_tensor(descriptor_set *scaffold, const dnn_tensor *tensor, int64_t id,
                              int parts, descriptor *out) {
    const int64_t *all = tensor->shape, alignment = 16;
    const int64_t strides[] = {all[1] * all[2] * all[3], 1, all[1] * all[3], all[1]};
    int64_t shape[] = {all[0], all[1], all[2], all[3]};
    shape[id == W ? 0 : 1] /= parts;
    const bool is_virtual = id >= CONVOLVED;
    const cudnnDataType_t type = tensor->dtype == DNN_F32 || is_virtual ? CUDNN_DATA_FLOAT
                                 : tensor->dtype == DNN_F16             ? CUDNN_DATA_HALF
                                                                        : CUDNN_DATA_BFLOAT16;
    return MAKE(scaffold, TENSOR, out, VALUES(TENSOR_DATA_TYPE, DATA_TYPE, 1, &type),
                VALUES(TENSOR_DIMENSIONS, INT64, 4, shape),
                VALUES(TENSOR_STRIDES, INT64, 4, strides), VALUES(TENSOR_UNIQUE_ID, INT64, 1, &id),
                VALUES(TENSOR_IS_VIRTUAL, BOOLEAN, 1, &is_virtual),
                VALUES(TENSOR_BYTE_ALIGNMENT, INT64, 1, &alignment));
}

static dnn_status make_window(descriptor_set *scaffold, const dnn_window *window, descriptor *out) {
#define PAIR(name, field) VALUES(name, INT64, 2, ((int64_t[]){window->field[0], window->field[1]}))
    return MAKE(scaffold, CONVOLUTION, out,
                VALUES(CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT}),
                VALUES(CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1,
                       &(cudnnConvolutionMode_t){CUDNN_CROSS_CORRELATION}),
                VALUES(CONVOLUTION_SPATIAL_DIMS, INT64, 1, &(int64_t){2}),
                PAIR(CONVOLUTION_FILTER_STRIDES, stride), PAIR(CONVOLUTION_DILATIONS, dilation),
                PAIR(CONVOLUTION_PRE_PADDINGS, pad_before),
                PAIR(CONVOLUTION_POST_PADDINGS, pad_after));
}

// cuDNN's names for the parts of each of the three forms.
typedef struct {
    cudnnBackendDescriptorType_t type;
    cudnnBackendAttributeName_t x, w, y, window, alpha, beta;
} form;

#define NAME(form, part) CUDNN_ATTR_OPERATION_CONVOLUTION_##form##_##part
#define FORM(type, form, x, w, y) \
    { \
        CUDNN_BACKEND_OPERATION_CONVOLUTION_##type##_DESCRIPTOR, NAME(form, x), NAME(form, w), \
            NAME(form, y), NAME(form, CONV_DESC), NAME(form, ALPHA), NAME(form, BETA) \
    }

static const form FORMS[] = {
    [DNN_CONV] = FORM(FORWARD, FORWARD, X, W, Y),
    [DNN_CONV_DATA] = FORM(BACKWARD_DATA, BWD_DATA, DX, W, DY),
    [DNN_CONV_FILTER] = FORM(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
};

static dnn_status make_convolution(descriptor_set *scaffold, const dnn_op *op, int parts,
                                   descriptor y, descriptor *out) {
    dnn_conv_roles tensors = dnn_conv_operands(op);
    descriptor x, w, window;
    DNN_TRY(make_tensor(scaffold, tensors.x, X, parts, &x));
    DNN_TRY(make_tensor(scaffold, tensors.w, W, parts, &w));
    DNN_TRY(make_window(scaffold, &op->window, &window));
    const form *names = &FORMS[op->kind];
    const float one = 1, zero = 0;
    return cudnn_make(scaffold, names->type, out,
                      (attribute[]){PART(names->x, &x),
                                    PART(names->w, &w),
                                    PART(names->y, &y),
                                    PART(names->window, &window),
                                    {names->alpha, CUDNN_TYPE_FLOAT, 1, &one},
                                    {names->beta, CUDNN_TYPE_FLOAT, 1, &zero},
                                    {0}});
}

// y = x + weight * b, or y = relu(x) without a b.
static dnn_status make_pointwise(descriptor_set *scaffold, descriptor x, descriptor b, float weight,
                                 descriptor y, descriptor *out) {
    const cudnnPointwiseMode_t mode = b ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD;
    descriptor function;
    DNN_TRY(MAKE(scaffold, POINTWISE, &function, VALUES(POINTWISE_MODE, POINTWISE_MODE, 1, &mode),
                 VALUES(POINTWISE_MATH_PREC, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT}),
                 VALUES(POINTWISE_NAN_PROPAGATION, NAN_PROPOGATION, 1,
                        &(cudnnNanPropagation_t){CUDNN_PROPAGATE_NAN})));
    return MAKE(scaffold, OPERATION_POINTWISE, out,
                PART(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &function),
                PART(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &x),
                PART(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &y),
                VALUES(OPERATION_POINTWISE_BDESC, BACKEND_DESCRIPTOR, b != NULL, &b), // or the end
                VALUES(OPERATION_POINTWISE_ALPHA2, FLOAT, 1, &weight));
}

// The precompiled engines know just this series, so a residual that is absent gets a weight of 0.
static dnn_status describe(const cudnn_inquiry *inquiry, descriptor_set *scaffold,
                           operation_list *out) {
    const dnn_op *op = inquiry->op;
    const variant self = *(const variant *)inquiry->details;
    const gpu_bias_epilogue *epilogue = self.epilogue;
    const dnn_tensor *y = dnn_conv_operands(op).y;
    const dnn_tensor bias = {.dtype = y->dtype, .shape = {1, y->shape[1], 1, 1}};
    descriptor t[WITH_BIAS + 1], *next = out->operations;
    out->count = epilogue ? 3 + epilogue->has_relu : 1;
    for (int id = Y; id <= (epilogue ? WITH_BIAS : Y); id++)
        DNN_TRY(make_tensor(scaffold, id == BIAS ? &bias : y, id, self.parts, &t[id]));
    DNN_TRY(make_convolution(scaffold, op, self.parts, t[epilogue ? CONVOLVED : Y], next++));
    if (!epilogue) return DNN_OK;
    float weight = epilogue->residual ? 1 : 0;
    descriptor biased = t[epilogue->has_relu ? WITH_BIAS : Y];
    DNN_TRY(make_pointwise(scaffold, t[CONVOLVED], t[RESIDUAL], weight, t[WITH_RESIDUAL], next++));
    DNN_TRY(make_pointwise(scaffold, t[WITH_RESIDUAL], t[BIAS], 1, biased, next++));
    return epilogue->has_relu ? make_pointwise(scaffold, biased, NULL, 0, t[Y], next) : DNN_OK;
}

static dnn_status add(gpu_device *gpu, const dnn_op *op, variant which, gpu_list *list) {
    cudnn_inquiry inquiry = {.op = op,
                             .family = which.parts > 1 ? &gpu_cudnn_by_group : &gpu_cudnn,
                             .describe = describe,
                             .details = &which,
                             .absorbs = which.epilogue != NULL,
                             .takes_fallbacks = !which.epilogue && which.parts == 1,
                             .most_compiled = !which.epilogue && which.parts == 1};
    return cudnn_inquire(gpu, &inquiry, list);
}

static bool read_epilogue(const dnn_step *step, gpu_bias_epilogue *out) {
    return step->op.kind == DNN_CONV &&
           gpu_read_bias_epilogue(step, step->op.operands[2].shape[1], out) && !out->mask;
}

static bool absorbs(const gpu_device *gpu, const dnn_step *step) {
    gpu_bias_epilogue epilogue;
    return read_epilogue(step, &epilogue);
}

static dnn_status list_parts(gpu_device *gpu, const dnn_step *step, int parts, gpu_list *out) {
    gpu_bias_epilogue epilogue;
    if (read_epilogue(step, &epilogue)) {
        dnn_status status = add(gpu, &step->op, (variant){&epilogue, parts}, out);
        if (gpu->dry) DNN_TRY(status); // On a card, the epilogue can run apart instead.
        if (out->count > 0 && (out->breadth != GPU_ALL || out->saved)) return DNN_OK;
    }
    return add(gpu, &step->op, (variant){NULL, parts}, out);
}

static dnn_status list_whole(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    return dnn_is_conv(&step->op) ? list_parts(gpu, step, 1, out) : DNN_OK;
}

static dnn_status list_by_group(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    enum { MOST_GROUPS = 32, MOST_USUAL_GROUPS = 4, LEAST_WIDTH = 16, LEAST_USUAL_WIDTH = 48 };
    const int groups = step->op.window.groups;
    if (!dnn_is_conv(&step->op) || groups == 1 || groups > MOST_GROUPS) return DNN_OK;
    const dnn_tensor *w = dnn_conv_operands(&step->op).w;
    int64_t inputs = w->shape[1], outputs = w->shape[0] / groups, width = dnn_min(inputs, outputs);
    bool is_usual = groups <= MOST_USUAL_GROUPS && width >= LEAST_USUAL_WIDTH;
    if (dnn_dtype_bytes(w->dtype, inputs | outputs) % 16 != 0 || width < LEAST_WIDTH) return DNN_OK;
    return is_usual || out->breadth == GPU_ALL ? list_parts(gpu, step, groups, out) : DNN_OK;
}

static void *after(const dnn_tensor *tensor, int64_t elements) {
    return (char *)dnn_tensor_data(tensor) + dnn_dtype_bytes(tensor->dtype, elements);
}

static dnn_status run(gpu_device *gpu, const dnn_step *step, const gpu_candidate *candidate,
                      void *workspace) {
    static const int64_t ids[] = {X, W, Y, BIAS, RESIDUAL};
    gpu_bias_epilogue epilogue;
    bool is_fused = candidate->absorbs && read_epilogue(step, &epilogue);
    int parts = candidate->family == &gpu_cudnn_by_group ? step->op.window.groups : 1;
    dnn_conv_roles t = dnn_conv_operands(&step->op);
    for (int part = 0; part < parts; part++) {
        int64_t outputs = t.y->shape[1] / parts * part;
        void *data[RESIDUAL] = {after(t.x, t.x->shape[1] / parts * part),
                                after(t.w, dnn_tensor_count(t.w) / parts * part),
                                after(t.y, outputs)};
        int count = Y;
        if (is_fused) {
            data[count++] = after(epilogue.bias, outputs);
            data[count++] = after(epilogue.residual ? epilogue.residual : t.y, outputs);
        }
        DNN_TRY(cudnn_execute(gpu, candidate, count, ids, data, workspace));
    }
    return DNN_OK;
}

const gpu_family gpu_cudnn = {.name = "cudnn",
                              .is_library = true,
                              .absorbs = absorbs,
                              .list = list_whole,
                              .run = run,
                              .release = cudnn_release,
                              .save = cudnn_save};
const gpu_family gpu_cudnn_by_group = {.name = "cudnn_by_group",
                                       .is_library = true,
                                       .absorbs = absorbs,
                                       .list = list_by_group,
                                       .run = run,
                                       .release = cudnn_release,
                                       .save = cudnn_save};
