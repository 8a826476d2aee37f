// Sizes round up to one of eight classes per power of two, which wastes at most an eighth, and a
// released block waits in its class's list. Blocks beyond the last class are few and costly to
// waste, so they are allocated exactly and freed at once.
//
// A GPU's driver takes longer to allocate than a small op takes to run. So small blocks there are
// cut from slabs, which are never given back.
#include "tensor/storage.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "tensor/backend.h"

enum { SMALLEST_BLOCK = 512, SMALLEST_POWER = 9 };
enum { LARGEST_CUT = 4 << 10, SLAB = 1 << 20 };
static const size_t CACHE_ALLOWANCE = (size_t)1 << 30;
static const double MIB = 1 << 20;

// Rounds `*bytes` up and returns its class, or -1 for a block that is too large to cache.
static int size_class(size_t *bytes) {
    int64_t size = dnn_max((int64_t)*bytes, SMALLEST_BLOCK);
    size = dnn_round_up(size, dnn_floor_power(size) / 8);
    int64_t power = dnn_floor_power(size);
    int index = 8 * (__builtin_ctzll(power) - SMALLEST_POWER) + (int)((size - power) / (power / 8));
    if (index >= DNN_SIZE_CLASSES) return -1;
    *bytes = (size_t)size;
    return index;
}

bool dnn_pool_has(const dnn_pool *pool, size_t bytes) {
    int index = size_class(&bytes);
    return index >= 0 && pool->waiting[index];
}

static bool is_cut(const dnn_device *device, size_t bytes) {
    return !device->is_host && bytes <= LARGEST_CUT;
}

void dnn_pool_trim(dnn_device *device) {
    dnn_pool *pool = &device->pool;
    for (int i = 0; i < DNN_SIZE_CLASSES; i++) {
        while (pool->waiting[i] && !is_cut(device, pool->waiting[i]->bytes)) {
            dnn_storage *block = pool->waiting[i];
            pool->waiting[i] = block->next;
            pool->cached -= block->bytes;
            device->backend->free(device, block->data);
            free(block);
        }
    }
}

static void trim_beyond(dnn_device *device, size_t bytes) {
    if (device->pool.cached > bytes + CACHE_ALLOWANCE) dnn_pool_trim(device);
}

static dnn_status take_memory(dnn_device *device, size_t bytes, void **data) {
    if (!is_cut(device, bytes)) return device->backend->allocate(device, bytes, data);
    dnn_pool *pool = &device->pool;
    size_t aligned = (size_t)dnn_round_up((int64_t)bytes, SMALLEST_BLOCK);
    if (pool->slab_left < aligned) {
        DNN_TRY(device->backend->allocate(device, SLAB, &pool->slab));
        pool->slab_left = SLAB;
    }
    pool->slab_left -= aligned;
    *data = (char *)pool->slab + pool->slab_left;
    return DNN_OK;
}

static void count_use(dnn_pool *pool, size_t bytes) {
    pool->used += bytes;
    if (pool->used > pool->peak) pool->peak = pool->used;
}

static dnn_status allocate(dnn_device *device, size_t bytes, void **data) {
    dnn_pool *pool = &device->pool;
    dnn_status status = take_memory(device, bytes, data);
    if (status == DNN_NO_MEMORY) {
        dnn_pool_trim(device);
        status = take_memory(device, bytes, data);
    }
    if (status == DNN_OK) count_use(pool, bytes);
    if (status != DNN_NO_MEMORY) return status;
    return dnn_no_memory("%s is out of memory: %.0f MiB more are needed, %.0f are free and dnnlua "
                         "holds %.0f; use a smaller batch, or drop tensors that you no longer need",
                         device->name, (double)bytes / MIB,
                         (double)device->backend->free_bytes(device) / MIB,
                         (double)pool->used / MIB);
}

dnn_status dnn_storage_new(dnn_device *device, size_t bytes, dnn_storage **out) {
    dnn_pool *pool = &device->pool;
    int index = size_class(&bytes);
    dnn_storage *block = index >= 0 ? pool->waiting[index] : NULL;
    if (block) {
        pool->waiting[index] = block->next;
        pool->cached -= bytes;
        count_use(pool, bytes);
    } else {
        // Between two eager steps nearly all blocks wait, so their use is judged by the peak.
        trim_beyond(device, pool->peak);
        block = malloc(sizeof *block);
        if (!block) return dnn_no_host_memory();
        *block = (dnn_storage){.device = device, .bytes = bytes};
        dnn_status status = allocate(device, bytes, &block->data);
        if (status != DNN_OK) {
            free(block);
            return status;
        }
    }
    block->references = 1;
    *out = block;
    return DNN_OK;
}

void dnn_storage_release(dnn_storage *storage) {
    if (!storage || --storage->references > 0) return;
    if (storage->is_borrowed) {
        free(storage);
        return;
    }
    dnn_device *device = storage->device;
    dnn_pool *pool = &device->pool;
    pool->used -= storage->bytes;
    size_t rounded = storage->bytes;
    int index = storage->data ? size_class(&rounded) : -1;
    if (index < 0 || rounded != storage->bytes) {
        device->backend->free(device, storage->data);
        free(storage);
        return;
    }
    storage->next = pool->waiting[index];
    pool->waiting[index] = storage;
    pool->cached += storage->bytes;
}

// A memory limit counts on getting what was planned, so only a slab's cuts grow to their class.
static dnn_status refill(dnn_storage *storage, size_t bytes) {
    bytes = (size_t)dnn_round_up((int64_t)bytes, SMALLEST_BLOCK);
    if (is_cut(storage->device, bytes)) size_class(&bytes);
    trim_beyond(storage->device, storage->device->pool.used);
    DNN_TRY(allocate(storage->device, bytes, &storage->data));
    storage->bytes = bytes;
    return DNN_OK;
}

dnn_status dnn_storage_reserve(dnn_storage *storage, size_t bytes) {
    if (bytes <= storage->bytes) return DNN_OK;
    dnn_device *device = storage->device;
    size_t before = storage->bytes;
    // The old block goes first, because both may not fit.
    if (!is_cut(device, before)) device->backend->free(device, storage->data);
    device->pool.used -= before;
    device->moves++;
    storage->data = NULL;
    storage->bytes = 0;
    dnn_status status = refill(storage, bytes);
    if (status != DNN_OK) refill(storage, before);
    return status;
}

dnn_status dnn_reserve_workspace(dnn_device *device, size_t bytes) {
    if (!device->workspace) DNN_TRY(dnn_storage_new(device, 0, &device->workspace));
    return dnn_storage_reserve(device->workspace, bytes);
}
