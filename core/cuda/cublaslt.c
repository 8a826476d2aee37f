// cuBLASLt's family: matrix products with f32 sums, and the convolutions that are such products. It
// takes matrices as column-major, so it is asked for the transposed result: c' = b' a'.
#include <stdlib.h>

#include "cuda/attached.h"
#include "cuda/family.h"
#include "cuda/matrices.h"

enum { MASK_ROW = 128 }; // It writes ReLU's mask in rows of a multiple of this many bits.

typedef struct {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layouts[3];
    cublasLtMatmulAlgo_t algorithm;
} matmul_plan;

static bool read_epilogue(const dnn_step *step, const gpu_matrices *t, gpu_bias_epilogue *out) {
    return t->c.shape[0] == 1 && gpu_read_bias_epilogue(step, t->c.shape[2], out) &&
           (!out->mask || t->c.shape[2] % MASK_ROW == 0);
}

static bool absorbs(const gpu_device *gpu, const dnn_step *step) {
    gpu_matrices t;
    gpu_bias_epilogue epilogue;
    return gpu_as_product(&step->op, &t) && read_epilogue(step, &t, &epilogue);
}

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

static dnn_status describe_product(const dnn_op *op, const gpu_matrices *t, matmul_plan *plan) {
    bool tf32 = op->tf32 && t->a.dtype == DNN_F32;
    CUBLAS(cublasLtMatmulDescInit(
        &plan->product, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(MatmulDesc, &plan->product, MATMUL_DESC_TRANSA, int32_t, operation(&t->b));
    SET(MatmulDesc, &plan->product, MATMUL_DESC_TRANSB, int32_t, operation(&t->a));
    DNN_TRY(describe_matrix(&t->a, &plan->layouts[0]));
    DNN_TRY(describe_matrix(&t->b, &plan->layouts[1]));
    return describe_matrix(&t->c, &plan->layouts[2]);
}

// In the transposed result, the channels are the rows, which is where cuBLASLt adds a bias.
static dnn_status describe_epilogue(const gpu_bias_epilogue *epilogue, const gpu_matrices *t,
                                    cublasLtMatmulDesc_t product) {
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE, uint32_t,
        epilogue->mask       ? CUBLASLT_EPILOGUE_RELU_AUX_BIAS
        : epilogue->has_relu ? CUBLASLT_EPILOGUE_RELU_BIAS
                             : CUBLASLT_EPILOGUE_BIAS);
    SET(MatmulDesc, product, MATMUL_DESC_BIAS_POINTER, void *, dnn_tensor_data(epilogue->bias));
    if (!epilogue->mask) return DNN_OK;
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE_AUX_POINTER, void *,
        dnn_tensor_data(epilogue->mask));
    SET(MatmulDesc, product, MATMUL_DESC_EPILOGUE_AUX_LD, int64_t, t->c.shape[2]);
    return DNN_OK;
}

// The largest power of two, up to 256, that divides the address of every row.
static uint32_t alignment(const dnn_tensor *tensor) {
    int64_t strides = dnn_leading_stride(tensor) | (tensor->shape[0] > 1 ? tensor->stride[0] : 0);
    int64_t bits = tensor->offset | dnn_dtype_bytes(tensor->dtype, strides) | 256;
    return (uint32_t)(bits & -bits);
}

static dnn_status describe_preference(const dnn_op *op, const gpu_matrices *t,
                                      cublasLtMatmulPreference_t wishes) {
    CUBLAS(cublasLtMatmulPreferenceInit(wishes));
    SET(MatmulPreference, wishes, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, op->wishes.workspace);
    // The other schemes round partial sums to the result's dtype.
    if (t->c.dtype != DNN_F32)
        SET(MatmulPreference, wishes, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, alignment(&t->b));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t, alignment(&t->a));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, alignment(&t->c));
    SET(MatmulPreference, wishes, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, alignment(&t->c));
    return DNN_OK;
}

static dnn_status run(gpu_device *gpu, const dnn_step *step, const gpu_candidate *candidate,
                      void *workspace) {
    matmul_plan *plan = candidate->plan;
    gpu_matrices t = {0};
    gpu_bias_epilogue epilogue = {0};
    gpu_as_product(&step->op, &t);
    if (candidate->absorbs && read_epilogue(step, &t, &epilogue))
        DNN_TRY(describe_epilogue(&epilogue, &t, &plan->product));
    const float one = 1, beta = epilogue.residual ? 1 : 0;
    CUBLAS(cublasLtMatmul(gpu->cublas, &plan->product, &one, dnn_tensor_data(&t.b),
                          &plan->layouts[1], dnn_tensor_data(&t.a), &plan->layouts[0], &beta,
                          dnn_tensor_data(epilogue.residual ? epilogue.residual : &t.c),
                          &plan->layouts[2], dnn_tensor_data(&t.c), &plan->layouts[2],
                          &plan->algorithm, workspace, candidate->workspace, gpu->stream));
    return DNN_OK;
}

static dnn_status open_library(gpu_device *gpu) {
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
#pragma omp critical
    if (!gpu->cublas) status = cublasLtCreate(&gpu->cublas);
    return check(status, "cublasLtCreate");
}

static bool is_aligned(const gpu_matrices *t) {
    return (alignment(&t->a) | alignment(&t->b) | alignment(&t->c)) % 16 == 0;
}

static bool can_split(const cublasLtMatmulAlgo_t *algorithm) {
    uint32_t schemes = 0;
    cublasLtMatmulAlgoCapGetAttribute(algorithm, CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK, &schemes,
                                      sizeof schemes, &(size_t){0});
    return schemes & CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
}

// The parts into which the sums are split: `least`, four times as many, and so on to `most`.
typedef struct {
    int64_t least, most;
} split_range;

// The heuristic may leave long sums to a few blocks, where rows are not aligned or the result is
// tiny. A step that is not timed gets a split only where its sums are long and unaligned.
static split_range choose_splits(const gpu_device *gpu, const dnn_op *op, const gpu_matrices *t,
                                 gpu_breadth breadth) {
    enum { SUMS_EACH = 64 * 64, FEW_BLOCKS = 8, LEAST_TERMS = 96, LONG = 2048, MOST_SPLITS = 256 };
    const int64_t blocks = dnn_ceil_div(dnn_tensor_count(&t->c), SUMS_EACH), terms = t->a.shape[2];
    const int64_t most =
        dnn_min(dnn_min(terms / LEAST_TERMS, 8 * gpu->processors / blocks), MOST_SPLITS);
    const split_range none = {1, 0};
    if (gpu->dry || most < 4) return none;
    if (breadth != GPU_FIRST) {
        const bool is_tiny = op->kind == DNN_MATMUL && blocks <= FEW_BLOCKS;
        return is_tiny || !is_aligned(t) ? (split_range){4, most} : none;
    }
    const bool has_tensor_cores = t->a.dtype != DNN_F32 || op->tf32;
    const bool is_vector = dnn_min(t->c.shape[1], t->c.shape[2]) == 1;
    if (is_aligned(t) || !has_tensor_cores || is_vector || terms < LONG) return none;
    const int64_t splits = dnn_floor_power(most / 2);
    return (split_range){splits, splits};
}

// Adds the heuristic's first algorithms that can split their sums among blocks, doing so.
static dnn_status add_splits(gpu_device *gpu, const dnn_op *op, matmul_plan plan,
                             const cublasLtMatmulHeuristicResult_t *results, int found,
                             split_range range, bool absorbs, gpu_list *list) {
    for (int i = 0, left = list->breadth == GPU_FIRST ? 1 : 2; i < found && left > 0; i++) {
        if (results[i].state != CUBLAS_STATUS_SUCCESS || !can_split(&results[i].algo)) continue;
        left--;
        plan.algorithm = results[i].algo;
        for (int splits = (int)range.least; splits <= range.most; splits *= 4) {
            gpu_candidate *candidate =
                gpu_propose(list, &gpu_cublaslt, absorbs, "split %d/%d", i + 1, splits);
            if (!candidate) continue;
            SET(MatmulAlgoConfig, &plan.algorithm, ALGO_CONFIG_SPLITK_NUM, int32_t, splits);
            SET(MatmulAlgoConfig, &plan.algorithm, ALGO_CONFIG_REDUCTION_SCHEME, uint32_t,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
            cublasLtMatmulHeuristicResult_t result;
            cublasStatus_t status = cublasLtMatmulAlgoCheck(
                gpu->cublas, &plan.product, &plan.layouts[1], &plan.layouts[0], &plan.layouts[2],
                &plan.layouts[2], &plan.algorithm, &result);
            if (status != CUBLAS_STATUS_SUCCESS || result.workspaceSize > op->wishes.workspace)
                continue;
            candidate->workspace = result.workspaceSize;
            DNN_TRY(gpu_add(list, &plan, sizeof plan));
        }
    }
    return DNN_OK;
}

// A dry device has no heuristic to ask, and takes one algorithm on trust.
static dnn_status add_algorithms(gpu_device *gpu, const dnn_op *op, const gpu_matrices *t,
                                 const gpu_bias_epilogue *epilogue, gpu_list *list) {
    matmul_plan plan = {0};
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatmulHeuristicResult_t results[GPU_USUAL_CANDIDATES] = {0};
    const split_range splits = choose_splits(gpu, op, t, list->breadth);
    const bool wants_one = list->breadth == GPU_FIRST, may_split = splits.most > 0;
    int found = 1, wanted = wants_one && !may_split ? 1 : GPU_USUAL_CANDIDATES;
    DNN_TRY(describe_product(op, t, &plan));
    if (epilogue) DNN_TRY(describe_epilogue(epilogue, t, &plan.product));
    DNN_TRY(describe_preference(op, t, &wishes));
    if (!gpu->dry) {
        DNN_TRY(open_library(gpu));
        CUBLAS(cublasLtMatmulAlgoGetHeuristic(gpu->cublas, &plan.product, &plan.layouts[1],
                                              &plan.layouts[0], &plan.layouts[2], &plan.layouts[2],
                                              &wishes, wanted, results, &found));
    }
    const int before = list->count;
    // The list starts with the likeliest candidate.
    if (may_split && wants_one)
        DNN_TRY(add_splits(gpu, op, plan, results, found, splits, epilogue != NULL, list));
    for (int i = 0; i < found && !(wants_one && list->count > before); i++) {
        gpu_candidate *candidate = gpu_propose(list, &gpu_cublaslt, epilogue != NULL, "%d", i + 1);
        if (!candidate || results[i].state != CUBLAS_STATUS_SUCCESS) continue;
        plan.algorithm = results[i].algo;
        candidate->workspace = results[i].workspaceSize;
        DNN_TRY(gpu_add(list, &plan, sizeof plan));
    }
    if (!may_split || wants_one) return DNN_OK;
    return add_splits(gpu, op, plan, results, found, splits, epilogue != NULL, list);
}

static dnn_status list(gpu_device *gpu, const dnn_step *step, gpu_list *out) {
    gpu_matrices t;
    gpu_bias_epilogue epilogue;
    if (!gpu_as_product(&step->op, &t)) return DNN_OK;
    // Rows that are not aligned get its older kernels, which cuDNN's may beat.
    out->has_held_back |= step->op.kind != DNN_MATMUL && !is_aligned(&t);
    if (read_epilogue(step, &t, &epilogue)) {
        dnn_status status = add_algorithms(gpu, &step->op, &t, &epilogue, out);
        if (gpu->dry) DNN_TRY(status); // On a card, the epilogue can run apart instead.
        if (out->count > 0 && out->breadth != GPU_ALL) return DNN_OK;
    }
    return add_algorithms(gpu, &step->op, &t, NULL, out);
}

const gpu_family gpu_cublaslt = {.name = "cublaslt",
                                 .is_library = true,
                                 .absorbs = absorbs,
                                 .list = list,
                                 .run = run,
                                 .release = free};
