// Where batches land on a device. Blocks take turns, so that one can be filled while the steps that
// read the others are still running. Only the Lua thread calls these functions.
#pragma once

#include "tensor/backend.h"

enum { DNN_DOCK_BLOCKS = 3 };

typedef struct {
    dnn_device *device;
    dnn_storage *blocks[DNN_DOCK_BLOCKS];
    void *unread[DNN_DOCK_BLOCKS]; // marks in the device's work, after which nothing reads a block
    int current;
} dnn_dock;

// Starts from a zeroed dock, which the caller closes even if this fails.
dnn_status dnn_dock_open(dnn_dock *dock, dnn_device *device, size_t bytes);
void dnn_dock_close(dnn_dock *dock);

// Host memory to send from. For a GPU it is pinned.
dnn_status dnn_dock_allocate(const dnn_dock *dock, size_t bytes, uint8_t **memory);
void dnn_dock_free(const dnn_dock *dock, uint8_t *memory);

// Copies such memory into the next block. The device must have been given all the work that reads
// the last one.
dnn_status dnn_dock_land(dnn_dock *dock, const uint8_t *memory, size_t bytes, dnn_storage **block);
