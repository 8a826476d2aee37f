// Work on many records at once, on all cores: measuring, decoding and re-encoding them.
#pragma once

#include "records/example.h"

typedef struct {
    const dnn_records *records;
    dnn_decoding decoding;
    const int32_t *indices; // from 1
    int64_t count;
    char **faults; // a zeroed place for each; a failure leaves its message, which the caller frees
} dnn_bulk;

typedef dnn_status dnn_bulk_task(dnn_example *example, int64_t place, const void *context);

// Opens each record and does a task on it. It fails only if a fault cannot even be noted.
dnn_status dnn_bulk_for_each(const dnn_bulk *bulk, dnn_bulk_task *perform, const void *context);

// Closes a stream in memory, and gives the status of all that was written to it.
dnn_status dnn_bulk_close_stream(FILE *stream, dnn_status status);

// All 0 for a record that cannot be read.
typedef struct {
    int32_t channels, height, width, label, holds_floats, is_encoded, is_deep;
} dnn_facts;

// Reads headers. With `sums` it decodes too, and gives each record's sum and sum of squares for
// each of the decoding's channels.
dnn_status dnn_bulk_survey(const dnn_bulk *bulk, dnn_facts *facts, double *sums);

// Puts the pixels of each record at `pixels + starts[i]`, if it has the sizes of `facts[i]`.
dnn_status dnn_bulk_decode(const dnn_bulk *bulk, const dnn_facts *facts, const int64_t *starts,
                           uint8_t *pixels);

typedef enum { DNN_AS_PNG = DNN_PNG, DNN_AS_JPEG = DNN_JPEG, DNN_AS_RAW, DNN_AS_IS } dnn_packing;

typedef struct {
    char *data;
    size_t bytes;
} dnn_packed;

// Makes a Datum of each, which the caller frees. Raw ones are BGR, as Caffe's tools write them.
dnn_status dnn_bulk_pack(const dnn_bulk *bulk, const int32_t *labels, dnn_packing as, int quality,
                         dnn_packed *datums);
