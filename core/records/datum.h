// Caffe's Datum message: a label, and an image as planes of bytes or floats, or as a file's bytes.
#pragma once

#include "image/image.h"

typedef struct {
    const uint8_t *data;
    size_t count;
} dnn_bytes;

// Points into the message that it was read from.
typedef struct {
    int channels, height, width, label;
    bool is_encoded;
    dnn_bytes data;
    size_t float_count;
    dnn_bytes message;
    dnn_bytes annotated; // the AnnotatedDatum of SSD's that it came in, if any
} dnn_datum;

// One box of an AnnotatedDatum, in the order of the columns of SSD's labels.
typedef struct {
    float label, instance;
    float box[4]; // left, top, right and bottom, in shares of the image
    float is_difficult;
} dnn_object;

// The message may also be an AnnotatedDatum. Unless it is encoded, its sizes are checked against
// what it holds.
dnn_status dnn_datum_parse(dnn_bytes message, dnn_datum *datum);

// Counts the objects of one that came in an AnnotatedDatum, and stores up to `room` of them.
dnn_status dnn_datum_objects(const dnn_datum *datum, dnn_object *objects, int room, int *count);

// The sizes of one that is not encoded.
dnn_image dnn_datum_shape(const dnn_datum *datum);

// Gives at least the region of such a one, as dnn_image_decode does.
dnn_status dnn_datum_unpack(const dnn_datum *datum, dnn_region *region, dnn_image *image);

// Each adds a message to `file`. `swaps` turns RGB into BGR.
void dnn_datum_write_raw(const dnn_image *image, bool swaps, int label, FILE *file);
void dnn_datum_write_encoded(dnn_bytes encoded, int label, FILE *file);
