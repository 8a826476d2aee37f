// Images as 8-bit pixels: reading PNG and JPEG files, and changing their size and channels.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

// Upright rows from the top, without gaps. A pixel is one grey byte, or R, G and B.
typedef struct {
    int channels, height, width;
    uint8_t *pixels;
} dnn_image;

typedef enum { DNN_IMAGE_HEADER, DNN_IMAGE_PIXELS } dnn_image_part;

// The format is told by the signature. On success the caller frees the image; a header has no
// pixels. The messages of dnn_image_read begin with the path.
dnn_status dnn_image_decode(const uint8_t *data, size_t bytes, dnn_image_part part,
                            dnn_image *image);
dnn_status dnn_image_read(const char *path, dnn_image_part part, dnn_image *image);

// Fails for sizes that no real picture has.
dnn_status dnn_image_check_size(const dnn_image *image);

// Gives uninitialised pixels to an image whose sizes are set.
dnn_status dnn_image_allocate(dnn_image *image);
void dnn_image_free(dnn_image *image);

// Copies pixels between images of one size. Grey is replicated, and colour becomes its luma.
void dnn_image_convert(const dnn_image *to, const dnn_image *from);

// Resamples in place with an antialiased triangle filter, as Pillow's BILINEAR does.
dnn_status dnn_image_resize(dnn_image *image, int height, int width);

static inline size_t dnn_image_bytes(const dnn_image *image) {
    return (size_t)image->height * (size_t)image->width * (size_t)image->channels;
}
