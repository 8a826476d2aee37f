// HDF5 files, from a plug-in that only a process which meets one loads.
#pragma once

#include <stdio.h>

#include "tensor/tensor.h"

typedef enum {
    DNN_HDF5_OTHER, // a group, or a data set of a kind that is not read
    DNN_HDF5_TEXT,
    DNN_HDF5_BYTES,
    DNN_HDF5_INTEGERS,
    DNN_HDF5_FLOATS,
} dnn_hdf5_kind;

// The shape of a text is its length.
typedef struct {
    dnn_hdf5_kind kind;
    int rank;
    int64_t shape[DNN_MAX_RANK];
} dnn_hdf5_item;

// The plug-in exports this as "dnn_hdf5_plugin". A file is a number above 0, and a name is a path
// within it. Elements are in row-major order: f32 for floats, i32 for integers, or else bytes.
typedef struct {
    // Without a path, it makes a new file in memory, since the library may crash on a full disk.
    dnn_status (*open)(const char *path, int64_t *file);
    void (*close)(int64_t file);

    // Writes the name of every group and data set, each with a zero byte after it.
    dnn_status (*list)(int64_t file, FILE *names);
    dnn_status (*describe)(int64_t file, const char *name, dnn_hdf5_item *item);

    // The library converts numbers to the kind that is asked for.
    dnn_status (*read)(int64_t file, const char *name, dnn_hdf5_kind kind, void *elements);
    dnn_status (*write)(int64_t file, const char *name, const dnn_hdf5_item *item,
                        const void *elements);

    // Gives the size of a file in memory and, unless `image` is NULL, its bytes.
    dnn_status (*image)(int64_t file, void *image, size_t *bytes);
} dnn_hdf5;
