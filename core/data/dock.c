#include "data/dock.h"

#include <stdlib.h>

#include "base/clock.h"

static const dnn_staging *staging_of(const dnn_dock *dock) {
    return dock->device->backend->staging;
}

dnn_status dnn_dock_open(dnn_dock *dock, dnn_device *device, size_t bytes) {
    dock->device = device;
    for (int i = 0; i < DNN_DOCK_BLOCKS; i++) {
        DNN_TRY(dnn_storage_new(device, bytes, &dock->blocks[i]));
        // The block's last owner may not be done with it.
        if (staging_of(dock)) DNN_TRY(staging_of(dock)->mark(device, &dock->unread[i]));
    }
    return DNN_OK;
}

void dnn_dock_close(dnn_dock *dock) {
    for (int i = 0; i < DNN_DOCK_BLOCKS; i++) {
        if (dock->unread[i]) staging_of(dock)->drop_mark(dock->device, dock->unread[i]);
        dnn_storage_release(dock->blocks[i]);
    }
    *dock = (dnn_dock){0};
}

dnn_status dnn_dock_allocate(const dnn_dock *dock, size_t bytes, uint8_t **memory) {
    if (staging_of(dock)) return staging_of(dock)->allocate(dock->device, bytes, (void **)memory);
    *memory = malloc(bytes);
    return *memory ? DNN_OK : dnn_no_host_memory();
}

void dnn_dock_free(const dnn_dock *dock, uint8_t *memory) {
    if (memory && staging_of(dock)) staging_of(dock)->free(dock->device, memory);
    else free(memory);
}

// The copy waits only for the step that last read its block, so it overlaps the ones after that.
// It also keeps the host from running so far ahead that the driver would spin.
dnn_status dnn_dock_land(dnn_dock *dock, const uint8_t *memory, size_t bytes, dnn_storage **block) {
    dnn_device *device = dock->device;
    const dnn_staging *staging = staging_of(dock);
    int last = dock->current, next = dock->current = (last + 1) % DNN_DOCK_BLOCKS;
    *block = dock->blocks[next];
    if (!staging) return device->backend->upload(device, (*block)->data, memory, bytes);
    DNN_TRY(staging->mark(device, &dock->unread[last]));
    double start = dnn_clock();
    DNN_TRY(staging->upload(device, (*block)->data, memory, bytes, dock->unread[next]));
    device->dock_seconds += dnn_clock() - start;
    return DNN_OK;
}
