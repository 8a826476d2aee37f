// Convolutions through cuDNN's backend API, on NHWC tensors with f32 sums.
#include "cuda/gpu.h"

typedef cudnnBackendDescriptor_t descriptor;

enum { MOST_CONFIGS = 40, MOST_DESCRIPTORS = 32 + 3 * (1 + 2 * MOST_CONFIGS) };

// The ids of a graph's tensors. Those from CONVOLVED on are virtual: they lie between operations.
enum { X = 1, W, Y, BIAS, RESIDUAL, CONVOLVED, WITH_RESIDUAL, WITH_BIAS };

typedef struct {
    gpu_candidates candidates;
    descriptor plans[GPU_MOST_CANDIDATES];
} conv_plan;

// Descriptors that are destroyed together.
typedef struct {
    descriptor made[MOST_DESCRIPTORS];
    int count;
} descriptor_set;

static dnn_status check(cudnnStatus_t status, const char *call) {
    if (status == CUDNN_STATUS_SUCCESS) return DNN_OK;
    char detail[512] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    dnn_set_message("cuDNN: %s in %.*s %s", cudnnGetErrorString(status), (int)strcspn(call, "("),
                    call, detail);
    return status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ? DNN_NO_MEMORY
                                                                          : DNN_FAILED;
}

#define CUDNN(call) DNN_TRY(check(call, #call))

typedef struct {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count;
    const void *values;
} attribute;

#define VALUES(name, type, count, values) \
    { CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values }
#define PART(name, parts) \
    { name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, parts }

static dnn_status create(descriptor_set *scaffold, cudnnBackendDescriptorType_t type,
                         descriptor *out) {
    CUDNN(cudnnBackendCreateDescriptor(type, out));
    scaffold->made[scaffold->count++] = *out;
    return DNN_OK;
}

static void dismantle(descriptor_set *scaffold) {
    while (scaffold->count > 0) cudnnBackendDestroyDescriptor(scaffold->made[--scaffold->count]);
}

// The list of attributes ends with an empty one.
static dnn_status make(descriptor_set *scaffold, cudnnBackendDescriptorType_t type, descriptor *out,
                       const attribute *attributes) {
    DNN_TRY(create(scaffold, type, out));
    for (const attribute *a = attributes; a->count > 0; a++)
        CUDNN(cudnnBackendSetAttribute(*out, a->name, a->type, a->count, a->values));
    CUDNN(cudnnBackendFinalize(*out));
    return DNN_OK;
}

#define MAKE(scaffold, type, out, ...) \
    make(scaffold, CUDNN_BACKEND_##type##_DESCRIPTOR, out, (attribute[]){__VA_ARGS__, {0}})

static dnn_status make_tensor(descriptor_set *scaffold, const dnn_tensor *tensor, int64_t id,
                              descriptor *out) {
    const int64_t *shape = tensor->shape, alignment = 16;
    const int64_t strides[] = {shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]};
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

static dnn_status make_convolution(descriptor_set *scaffold, const dnn_op *op, descriptor y,
                                   descriptor *out) {
    dnn_conv_roles tensors = dnn_conv_operands(op);
    descriptor x, w, window;
    DNN_TRY(make_tensor(scaffold, tensors.x, X, &x));
    DNN_TRY(make_tensor(scaffold, tensors.w, W, &w));
    DNN_TRY(make_window(scaffold, &op->window, &window));
    const form *names = &FORMS[op->kind];
    const float one = 1, zero = 0;
    return make(scaffold, names->type, out,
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

typedef struct {
    descriptor operations[4];
    int count;
} operation_list;

// The precompiled engines know just this series, so a residual that is absent gets a weight of 0.
static dnn_status make_operations(descriptor_set *scaffold, const dnn_op *op, bool absorbs,
                                  operation_list *out) {
    const dnn_tensor *y = dnn_conv_operands(op).y;
    descriptor t[WITH_BIAS + 1], *next = out->operations;
    out->count = absorbs ? 3 + op->has_relu : 1;
    for (int id = Y; id <= (absorbs ? WITH_BIAS : Y); id++)
        DNN_TRY(make_tensor(scaffold, id == BIAS ? &op->operands[3] : y, id, &t[id]));
    DNN_TRY(make_convolution(scaffold, op, t[absorbs ? CONVOLVED : Y], next++));
    if (!absorbs) return DNN_OK;
    float weight = op->operands[4].storage ? 1 : 0;
    descriptor biased = t[op->has_relu ? WITH_BIAS : Y];
    DNN_TRY(make_pointwise(scaffold, t[CONVOLVED], t[RESIDUAL], weight, t[WITH_RESIDUAL], next++));
    DNN_TRY(make_pointwise(scaffold, t[WITH_RESIDUAL], t[BIAS], 1, biased, next++));
    return op->has_relu ? make_pointwise(scaffold, biased, NULL, 0, t[Y], next) : DNN_OK;
}

// An engine's notes, as a set of bits.
static dnn_status read_notes(descriptor engine, cudnnBackendAttributeName_t name,
                             cudnnBackendAttributeType_t type, unsigned *bits) {
    int notes[32];
    int64_t count = 0;
    CUDNN(cudnnBackendGetAttribute(engine, name, type, DNN_COUNT(notes), &count, notes));
    for (int i = 0; i < count; i++) *bits |= 1u << notes[i];
    return DNN_OK;
}

// Engines must not round more than the dtype says. Those compiled at run time take a second each
// and are seldom faster, so they are a last resort, as are those whose sums vary between runs.
static dnn_status is_acceptable(descriptor_set *scaffold, const dnn_op *op, descriptor config,
                                bool last_resort, bool *acceptable) {
    descriptor engine;
    int64_t count;
    unsigned numerics = 0, behaviour = 0;
    DNN_TRY(create(scaffold, CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
    CUDNN(cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine));
    DNN_TRY(
        read_notes(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &numerics));
    DNN_TRY(
        read_notes(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, &behaviour));
    unsigned unwanted = 1u << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                        1u << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                        1u << CUDNN_NUMERICAL_NOTE_FFT | 1u << CUDNN_NUMERICAL_NOTE_WINOGRAD;
    if (op->operands[0].dtype == DNN_F32 && !op->tf32)
        unwanted |= 1u << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (!last_resort || op->deterministic) unwanted |= 1u << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    *acceptable = !(numerics & unwanted) &&
                  (last_resort || !(behaviour & 1u << CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION));
    return DNN_OK;
}

// Adds the config's plan to the candidates, if it builds and its workspace is modest.
static void try_config(gpu_device *gpu, descriptor config, size_t most_workspace, conv_plan *plan) {
    descriptor_set own = {0};
    descriptor built;
    int64_t count, bytes = 0;
    if (MAKE(&own, EXECUTION_PLAN, &built, VALUES(EXECUTION_PLAN_HANDLE, HANDLE, 1, &gpu->cudnn),
             PART(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &config)) != DNN_OK ||
        cudnnBackendGetAttribute(built, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64,
                                 1, &count, &bytes) != CUDNN_STATUS_SUCCESS ||
        (size_t)bytes > most_workspace) {
        dismantle(&own);
        return;
    }
    plan->candidates.workspace[plan->candidates.count] = (size_t)bytes;
    plan->plans[plan->candidates.count++] = built;
}

// For a graph that it does not support, the heuristic fails or lists nothing.
static dnn_status add_candidates(gpu_device *gpu, const dnn_op *op, descriptor_set *scaffold,
                                 descriptor graph, cudnnBackendHeurMode_t mode, conv_plan *plan) {
    descriptor heuristic, configs[MOST_CONFIGS];
    int64_t count = 0;
    bool last_resort = mode == CUDNN_HEUR_MODE_FALLBACK;
    DNN_TRY(MAKE(scaffold, ENGINEHEUR, &heuristic,
                 PART(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph),
                 VALUES(ENGINEHEUR_MODE, HEUR_MODE, 1, &mode)));
    for (int i = 0; i < MOST_CONFIGS; i++)
        DNN_TRY(create(scaffold, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[i]));
    CUDNN(cudnnBackendGetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, MOST_CONFIGS, &count, configs));
    int wanted = op->tune ? GPU_MOST_CANDIDATES : 1;
    for (int i = 0; i < dnn_min(count, MOST_CONFIGS) && plan->candidates.count < wanted; i++) {
        bool acceptable;
        DNN_TRY(is_acceptable(scaffold, op, configs[i], last_resort, &acceptable));
        if (acceptable)
            try_config(gpu, configs[i], last_resort ? SIZE_MAX : op->most_workspace, plan);
    }
    return DNN_OK;
}

static dnn_status execute(gpu_device *gpu, const dnn_op *op, descriptor_set *scaffold,
                          descriptor plan, bool has_absorbed, void *workspace) {
    static const int64_t ids[] = {X, W, Y, BIAS, RESIDUAL};
    int count = has_absorbed ? RESIDUAL : Y;
    dnn_conv_roles tensors = dnn_conv_operands(op);
    dnn_epilogue epilogue = dnn_epilogue_operands(op);
    void *y = dnn_tensor_data(tensors.y);
    void *data[] = {dnn_tensor_data(tensors.x), dnn_tensor_data(tensors.w), y, epilogue.bias,
                    epilogue.residual ? epilogue.residual : y};
    descriptor pack;
    DNN_TRY(MAKE(scaffold, VARIANT_PACK, &pack, VALUES(VARIANT_PACK_UNIQUE_IDS, INT64, count, ids),
                 VALUES(VARIANT_PACK_DATA_POINTERS, VOID_PTR, count, data),
                 VALUES(VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace)));
    CUDNN(cudnnSetStream(gpu->cudnn, gpu->stream));
    CUDNN(cudnnBackendExecute(gpu->cudnn, plan, pack));
    return DNN_OK;
}

static dnn_status run(gpu_device *gpu, const dnn_op *op, const gpu_candidates *candidates,
                      int index, void *workspace) {
    descriptor_set scaffold = {0};
    dnn_status status = execute(gpu, op, &scaffold, ((const conv_plan *)candidates)->plans[index],
                                candidates->have_absorbed, workspace);
    dismantle(&scaffold);
    return status;
}

// An epilogue is not worth a kernel of last resort.
static dnn_status search(gpu_device *gpu, const dnn_op *op, descriptor_set *scaffold, bool absorbs,
                         conv_plan *plan) {
    operation_list list;
    descriptor graph;
    DNN_TRY(make_operations(scaffold, op, absorbs, &list));
    if (gpu->dry) return DNN_OK;
    if (!gpu->cudnn) CUDNN(cudnnCreate(&gpu->cudnn));
    DNN_TRY(MAKE(scaffold, OPERATIONGRAPH, &graph,
                 VALUES(OPERATIONGRAPH_HANDLE, HANDLE, 1, &gpu->cudnn),
                 VALUES(OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, list.count, list.operations)));
    add_candidates(gpu, op, scaffold, graph, CUDNN_HEUR_MODE_A, plan); // another way may yet work
    if (plan->candidates.count > 0 || absorbs) return DNN_OK;
    return add_candidates(gpu, op, scaffold, graph, CUDNN_HEUR_MODE_FALLBACK, plan);
}

static dnn_status find_candidates(gpu_device *gpu, const dnn_op *op, descriptor_set *scaffold,
                                  conv_plan *plan) {
    gpu_candidates *candidates = &plan->candidates;
    dnn_status status = dnn_has_epilogue(op) ? search(gpu, op, scaffold, true, plan) : DNN_OK;
    if (gpu->dry) DNN_TRY(status); // on a card, the epilogue's sweep can stand in
    candidates->have_absorbed = candidates->count > 0;
    if (!candidates->have_absorbed) DNN_TRY(search(gpu, op, scaffold, false, plan));
    if (candidates->count > 0 || gpu->dry) return DNN_OK;
    return dnn_fail("cuDNN has no kernel for this convolution in %s; try another precision",
                    dnn_dtype_names[op->operands[0].dtype]);
}

static dnn_status make_plan(gpu_device *gpu, const dnn_op *op, const char *key,
                            gpu_candidates *candidates) {
    conv_plan *plan = (conv_plan *)candidates;
    descriptor_set scaffold = {0};
    candidates->run = run;
    dnn_status status = find_candidates(gpu, op, &scaffold, plan);
    if (status == DNN_OK) status = gpu_tune(gpu, op, key, candidates);
    for (int i = 0; i < candidates->count; i++)
        if (status != DNN_OK || i != candidates->chosen)
            cudnnBackendDestroyDescriptor(plan->plans[i]);
    dismantle(&scaffold);
    return status;
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    return gpu_prepare_chosen(device, step, sizeof(conv_plan), make_plan);
}

const dnn_primitive gpu_conv = {.prepare = prepare, .run = gpu_run_chosen};
