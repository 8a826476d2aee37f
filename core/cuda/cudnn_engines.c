// The usual candidates are precompiled, repeat their sums and need little workspace. For narrow
// groups, odd channel counts and attention, the only fast engines are compiled at run time, which
// takes a second each, or copy whole tensors into the workspace. They are listed when all are.
#include "cuda/cudnn_engines.h"

#include <omp.h>
#include <stdlib.h>

enum { MOST_SUGGESTED = 12, MOST_FALLBACKS = 3 };

typedef struct {
    const cudnn_inquiry *asked;
    gpu_list *list;
    cudnnHandle_t handle;
    descriptor_set scaffold;
    descriptor graph;
} listing;

typedef struct {
    bool has_tensor_cores, is_exact; // it rounds no more than the dtype says
    bool varies, compiles;
} engine_traits;

dnn_status cudnn_check(cudnnStatus_t status, const char *call) {
    if (status == CUDNN_STATUS_SUCCESS) return DNN_OK;
    char detail[512] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    dnn_set_message("cuDNN: %s in %.*s %s", cudnnGetErrorString(status), (int)strcspn(call, "("),
                    call, detail);
    return status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ? DNN_NO_MEMORY
                                                                          : DNN_FAILED;
}

static dnn_status create(descriptor_set *scaffold, cudnnBackendDescriptorType_t type,
                         descriptor *out) {
    CUDNN(cudnnBackendCreateDescriptor(type, out));
    scaffold->made[scaffold->count++] = *out;
    return DNN_OK;
}

static void dismantle(descriptor_set *scaffold) {
    while (scaffold->count > 0) cudnnBackendDestroyDescriptor(scaffold->made[--scaffold->count]);
}

dnn_status cudnn_make(descriptor_set *scaffold, cudnnBackendDescriptorType_t type, descriptor *out,
                      const attribute *attributes) {
    DNN_TRY(create(scaffold, type, out));
    for (const attribute *a = attributes; a->count > 0; a++)
        CUDNN(cudnnBackendSetAttribute(*out, a->name, a->type, a->count, a->values));
    CUDNN(cudnnBackendFinalize(*out));
    return DNN_OK;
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

static dnn_status read_traits(listing *self, descriptor config, engine_traits *out) {
    descriptor engine;
    int64_t count;
    unsigned numerics = 0, behaviour = 0;
    DNN_TRY(create(&self->scaffold, CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
    CUDNN(cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine));
    DNN_TRY(
        read_notes(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &numerics));
    DNN_TRY(
        read_notes(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, &behaviour));
    unsigned inexact = 1u << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS |
                       1u << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                       1u << CUDNN_NUMERICAL_NOTE_FFT | 1u << CUDNN_NUMERICAL_NOTE_WINOGRAD;
    if (self->asked->op->operands[0].dtype == DNN_F32 && !self->asked->op->tf32)
        inexact |= 1u << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    *out = (engine_traits){.is_exact = !(numerics & inexact),
                           .has_tensor_cores = numerics & 1u << CUDNN_NUMERICAL_NOTE_TENSOR_CORE,
                           .varies = self->asked->varies ||
                                     numerics & 1u << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
                           .compiles = behaviour & 1u << CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION};
    return DNN_OK;
}

// Completes the candidate with a plan made from `source`, if that builds and its workspace fits.
static bool build(const listing *self, gpu_candidate *candidate, attribute source, size_t room) {
    descriptor_set own = {0};
    int64_t count, bytes = 0;
    if (MAKE(&own, EXECUTION_PLAN, &candidate->plan,
             VALUES(EXECUTION_PLAN_HANDLE, HANDLE, 1, &self->handle), source) != DNN_OK ||
        cudnnBackendGetAttribute(candidate->plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                 CUDNN_TYPE_INT64, 1, &count, &bytes) != CUDNN_STATUS_SUCCESS ||
        (size_t)bytes + self->asked->scratch > room) {
        dismantle(&own);
        return false;
    }
    candidate->workspace = (size_t)bytes + self->asked->scratch;
    self->list->count++;
    return true;
}

// Compiling is too slow for a step that runs once, and is put off for one that is timed.
static bool is_listed(const listing *self, engine_traits traits) {
    const dnn_wishes *wishes = &self->asked->op->wishes;
    if (self->list->needs_tensor_cores && !traits.has_tensor_cores) return false;
    if (self->list->breadth == GPU_ALL) return !(traits.varies && wishes->deterministic);
    return !traits.varies && (!traits.compiles || wishes->deterministic);
}

// For a graph that it does not support, a heuristic fails or lists nothing.
static dnn_status add_engines(listing *self, cudnnBackendHeurMode_t mode, int most) {
    descriptor heuristic, configs[CUDNN_MOST_CONFIGS];
    int64_t count = 0;
    DNN_TRY(MAKE(&self->scaffold, ENGINEHEUR, &heuristic,
                 PART(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &self->graph),
                 VALUES(ENGINEHEUR_MODE, HEUR_MODE, 1, &mode)));
    for (int i = 0; i < CUDNN_MOST_CONFIGS; i++)
        DNN_TRY(create(&self->scaffold, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[i]));
    CUDNN(cudnnBackendGetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, CUDNN_MOST_CONFIGS, &count,
                                   configs));
    gpu_list *list = self->list;
    const dnn_wishes *wishes = &self->asked->op->wishes;
    size_t room = list->breadth == GPU_USUAL ? wishes->workspace : wishes->spare_workspace;
    const char *kind = mode == CUDNN_HEUR_MODE_FALLBACK ? "fallback " : "";
    if (mode == CUDNN_HEUR_MODE_FALLBACK && list->count == 0) room = SIZE_MAX;
    int most_compiled = mode == CUDNN_HEUR_MODE_A ? self->asked->most_compiled : list->count == 0;
    for (int i = 0, added = 0, exact = 0; i < dnn_min(count, CUDNN_MOST_CONFIGS); i++) {
        engine_traits traits;
        gpu_candidate *candidate =
            gpu_propose(list, self->asked->family, self->asked->absorbs, "%s%d", kind, i + 1);
        if (!candidate || added == most) continue;
        DNN_TRY(read_traits(self, configs[i], &traits));
        if (!traits.is_exact || (exact++ >= most_compiled && traits.compiles)) continue;
        candidate->varies = traits.varies;
        attribute config = PART(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &configs[i]);
        bool is_added = is_listed(self, traits) && build(self, candidate, config, room);
        list->has_held_back |= exact == 1 && !is_added;
        added += is_added;
    }
    return DNN_OK;
}

static bool restore(const listing *self) {
    const char *saved = self->list->saved;
    gpu_candidate *candidate = gpu_propose(self->list, self->asked->family, self->asked->absorbs,
                                           "%s", gpu_variant_of(self->list->wanted));
    attribute json =
        VALUES(EXECUTION_PLAN_JSON_REPRESENTATION, CHAR, (int64_t)strlen(saved) + 1, saved);
    return candidate && build(self, candidate, json, self->asked->op->wishes.spare_workspace);
}

static dnn_status inquire(gpu_device *gpu, listing *self) {
    gpu_list *list = self->list;
    operation_list graph = {0};
    DNN_TRY(self->asked->describe(self->asked, &self->scaffold, &graph));
    if (gpu->dry) {
        list->count += gpu_propose(list, self->asked->family, self->asked->absorbs, "1") != NULL;
        return DNN_OK;
    }
    cudnnHandle_t *handle = &gpu->cudnn[omp_get_thread_num()];
    if (!*handle) CUDNN(cudnnCreate(handle));
    self->handle = *handle;
    if (list->saved && restore(self)) return DNN_OK;
    DNN_TRY(MAKE(&self->scaffold, OPERATIONGRAPH, &self->graph,
                 VALUES(OPERATIONGRAPH_HANDLE, HANDLE, 1, &self->handle),
                 VALUES(OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, graph.count, graph.operations)));
    const int most[] = {
        [GPU_FIRST] = 1, [GPU_USUAL] = GPU_USUAL_CANDIDATES, [GPU_ALL] = MOST_SUGGESTED};
    dnn_status status = add_engines(self, CUDNN_HEUR_MODE_A, most[list->breadth]);
    if (!self->asked->takes_fallbacks || list->breadth != GPU_ALL) return status;
    return add_engines(self, CUDNN_HEUR_MODE_FALLBACK, MOST_FALLBACKS);
}

dnn_status cudnn_inquire(gpu_device *gpu, const cudnn_inquiry *inquiry, gpu_list *list) {
    listing self = {.asked = inquiry, .list = list};
    dnn_status status = inquire(gpu, &self);
    dismantle(&self.scaffold);
    return status;
}

dnn_status cudnn_execute(gpu_device *gpu, const gpu_candidate *candidate, int count,
                         const int64_t *ids, void *const *data, void *workspace) {
    if (!gpu->cudnn[0]) CUDNN(cudnnCreate(&gpu->cudnn[0]));
    CUDNN(cudnnSetStream(gpu->cudnn[0], gpu->stream));
    descriptor_set scaffold = {0};
    descriptor addresses;
    dnn_status status = MAKE(&scaffold, VARIANT_PACK, &addresses,
                             VALUES(VARIANT_PACK_UNIQUE_IDS, INT64, count, ids),
                             VALUES(VARIANT_PACK_DATA_POINTERS, VOID_PTR, count, data),
                             VALUES(VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace));
    if (status == DNN_OK)
        status = cudnn_check(cudnnBackendExecute(gpu->cudnn[0], candidate->plan, addresses),
                             "cudnnBackendExecute");
    dismantle(&scaffold);
    return status;
}

void cudnn_release(void *plan) {
    if (plan) cudnnBackendDestroyDescriptor(plan);
}

// A plan's JSON holds the code of an engine that was compiled for it.
char *cudnn_save(const void *plan) {
    const cudnnBackendAttributeName_t name = CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION;
    int64_t length = 0;
    if (cudnnBackendGetAttribute((descriptor)plan, name, CUDNN_TYPE_CHAR, 0, &length, NULL) !=
        CUDNN_STATUS_SUCCESS)
        return NULL;
    char *json = calloc((size_t)length + 1, 1);
    if (json && cudnnBackendGetAttribute((descriptor)plan, name, CUDNN_TYPE_CHAR, length, &length,
                                         json) == CUDNN_STATUS_SUCCESS)
        return json;
    free(json);
    return NULL;
}
