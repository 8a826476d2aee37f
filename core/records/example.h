// From a record to the pixels that a data set has for it.
#pragma once

#include "image/fit.h"
#include "records/records.h"

// What all the records of a set go through.
typedef struct {
    int channels;      // 0 keeps each record's own
    int height, width; // to stretch to, or 0
    dnn_resize_mode resize_mode;
    int short_side; // to scale to, or 0
    bool antialias, is_cubic;
    bool swaps_encoded, swaps_raw; // between RGB and BGR
    bool truncates_grey;           // of a colour PNG, as OpenCV does under Caffe
    dnn_image_rules rules;         // if they give floats, then all records do
} dnn_decoding;

typedef struct {
    const dnn_records *records;
    int64_t index;
    const dnn_decoding *decoding;
    dnn_datum datum;
    void *owned;
    dnn_image stored, shape; // the sizes before and after decoding, without pixels
    dnn_image image;         // `region` of it, in the stored order of channels
    dnn_region region;
} dnn_example;

// Reads a record and its sizes. The caller closes the example even if this fails.
dnn_status dnn_example_open(dnn_example *example, const dnn_records *records, int64_t index,
                            const dnn_decoding *decoding);
void dnn_example_close(dnn_example *example);

// Decodes at least `wanted`, as dnn_image_decode does.
dnn_status dnn_example_decode(dnn_example *example, dnn_region wanted);

// Copies a box of what was decoded, with the set's channels in the set's order.
void dnn_example_copy(const dnn_example *example, dnn_box box, void *pixels);

// Decodes all of it that way, into an image that the caller frees.
dnn_status dnn_example_load(dnn_example *example, dnn_image *image);
