// Matrix products through cuBLASLt, with f32 sums. It takes matrices as column-major, so it is
// asked for the transposed result: c' = b' a'.
#include "cuda/gpu.h"

typedef struct {
    gpu_candidates candidates;
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layouts[3];
    cublasLtMatmulHeuristicResult_t results[GPU_MOST_CANDIDATES];
} matmul_plan;

static dnn_status check(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS) return DNN_OK;
    dnn_set_message("cuBLASLt: %s in %.*s", cublasLtGetStatusString(status),
                    (int)strcspn(call, "("), call);
    return status == CUBLAS_STATUS_ALLOC_FAILED ? DNN_NO_MEMORY : DNN_FAILED;
}

#define CUBLAS(call) DNN_TRY(check(call, #call))

// Sets an attribute of one of cuBLASLt's objects to a value of the given type.
#define SET(class, object, name, type, value) \
    CUBLAS(cublasLt##class##SetAttribute(object, CUBLASLT_##name, &(type){value}, sizeof(type)))

static dnn_status describe_matrix(const dnn_tensor *tensor, cublasLtMatrixLayout_t layout) {
    cudaDataType type = tensor->dtype == DNN_F32   ? CUDA_R_32F
                        : tensor->dtype == DNN_F16 ? CUDA_R_16F
                                                   : CUDA_R_16BF;
    int along = dnn_is_transposed(tensor) ? 1 : 2;
    CUBLAS(cublasLtMatrixLayoutInit(layout, type, (uint64_t)tensor->shape[along],
                                    (uint64_t)tensor->shape[3 - along],
                                    dnn_leading_stride(tensor)));
    if (tensor->shape[0] == 1) return DNN_OK;
    SET(MatrixLayout, layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)tensor->shape[0]);
    SET(MatrixLayout, layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, tensor->stride[0]);
    return DNN_OK;
}

static int32_t operation(const dnn_tensor *matrix) {
    return dnn_is_transposed(matrix) ? CUBLAS_OP_T : CUBLAS_OP_N;
}

static dnn_status describe_product(const dnn_op *op, matmul_plan *plan) {
    bool tf32 = op->tf32 && op->operands[0].dtype == DNN_F32;
    CUBLAS(cublasLtMatmulDescInit(
        &plan->product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(MatmulDesc, &plan->product, MATMUL_DESC_TRANSA, int32_t, operation(&op->operands[1]));
    SET(MatmulDesc, &plan->product, MATMUL_DESC_TRANSB, int32_t, operation(&op->operands[0]));
    for (int i = 0; i < 3; i++) DNN_TRY(describe_matrix(&op->operands[i], &plan->layouts[i]));
    return DNN_OK;
}

// In the transposed result, the channels are the rows, which is where cuBLASLt adds a bias.
static dnn_status describe_epilogue(const dnn_op *op, cublasLtMatmulDesc_t product) {
    dnn_epilogue epilogue = dnn_epilogue_operands(op);
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE, uint32_t,
        epilogue.mask  ? CUBLASLT_EPILOGUE_RELU_AUX_BIAS
        : op->has_relu ? CUBLASLT_EPILOGUE_RELU_BIAS
                       : CUBLASLT_EPILOGUE_BIAS);
    SET(MatmulDesc, product, MATMUL_DESC_BIAS_POINTER, void *, epilogue.bias);
    if (!epilogue.mask) return DNN_OK;
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE_AUX_POINTER, void *, epilogue.mask);
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE_AUX_LD, int64_t, op->operands[2].shape[2]);
    return DNN_OK;
}

// The largest power of two, up to 256, that divides the address of every row.
static uint32_t alignment(const dnn_tensor *tensor) {
    int64_t strides = dnn_leading_stride(tensor) | (tensor->shape[0] > 1 ? tensor->stride[0] : 0);
    int64_t bits = tensor->offset | dnn_dtype_bytes(tensor->dtype, strides) | 256;
    return (uint32_t)(bits & -bits);
}

static dnn_status describe_preference(const dnn_op *op, cublasLtMatmulPreference_t wishes) {
    const dnn_tensor *t = op->operands;
    CUBLAS(cublasLtMatmulPreferenceInit(wishes));
    SET(MatmulPreference, wishes, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, op->most_workspace);
    // The other schemes round partial sums to the result's dtype.
    SET(MatmulPreference, wishes, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, alignment(&t[1]));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t, alignment(&t[0]));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, alignment(&t[2]));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, alignment(&t[2]));
    return DNN_OK;
}

static dnn_status run(gpu_device *gpu, const dnn_op *op, const gpu_candidates *candidates,
                      int index, void *workspace) {
    matmul_plan *plan = (matmul_plan *)candidates;
    void *residual = candidates->have_absorbed ? dnn_epilogue_operands(op).residual : NULL;
    const float one = 1, beta = residual ? 1 : 0;
    void *a = dnn_tensor_data(&op->operands[0]), *b = dnn_tensor_data(&op->operands[1]);
    void *c = dnn_tensor_data(&op->operands[2]);
    if (candidates->have_absorbed) DNN_TRY(describe_epilogue(op, &plan->product));
    CUBLAS(cublasLtMatmul(gpu->cublas, &plan->product, &one, b, &plan->layouts[1], a,
                          &plan->layouts[0], &beta, residual ? residual : c, &plan->layouts[2], c,
                          &plan->layouts[2], &plan->results[index].algo, workspace,
                          candidates->workspace[index], gpu->stream));
    return DNN_OK;
}

static dnn_status find_candidates(gpu_device *gpu, const dnn_op *op, bool absorbs,
                                  matmul_plan *plan) {
    gpu_candidates *candidates = &plan->candidates;
    cublasLtMatmulPreferenceOpaque_t wishes;
    DNN_TRY(describe_product(op, plan));
    if (absorbs) DNN_TRY(describe_epilogue(op, &plan->product));
    DNN_TRY(describe_preference(op, &wishes));
    if (gpu->dry) return DNN_OK;
    if (!gpu->cublas) CUBLAS(cublasLtCreate(&gpu->cublas));
    int found = 0;
    CUBLAS(cublasLtMatmulAlgoGetHeuristic(
        gpu->cublas, &plan->product, &plan->layouts[1], &plan->layouts[0], &plan->layouts[2],
        &plan->layouts[2], &wishes, op->tune ? GPU_MOST_CANDIDATES : 1, plan->results, &found));
    for (int i = 0; i < found; i++)
        if (plan->results[i].state == CUBLAS_STATUS_SUCCESS)
            plan->results[candidates->count++] = plan->results[i];
    if (candidates->count == 0) return dnn_fail("cuBLASLt has no kernel for this matrix product");
    for (int i = 0; i < candidates->count; i++)
        candidates->workspace[i] = plan->results[i].workspaceSize;
    return DNN_OK;
}

static dnn_status make_plan(gpu_device *gpu, const dnn_op *op, const char *key,
                            gpu_candidates *candidates) {
    matmul_plan *plan = (matmul_plan *)candidates;
    candidates->run = run;
    candidates->have_absorbed =
        dnn_has_epilogue(op) && find_candidates(gpu, op, true, plan) == DNN_OK;
    if (!candidates->have_absorbed) DNN_TRY(find_candidates(gpu, op, false, plan));
    return gpu_tune(gpu, op, key, candidates);
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    return gpu_prepare_chosen(device, step, sizeof(matmul_plan), make_plan);
}

const dnn_primitive gpu_matmul = {.prepare = prepare, .run = gpu_run_chosen};
