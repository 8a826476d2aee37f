// Images as pixels: reading files, and changing their size and channels.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/status.h"
#include "tensor/resample.h"

// Upright rows from the top, without gaps. A file's pixel is grey, or R, G and B, in levels from 0
// to 255. Those of a TIFF or a Datum may have any number of channels.
typedef struct {
    int channels, height, width;
    uint8_t *pixels;
    bool holds_floats;
    bool is_deep;    // its file has 16 bits in a sample
    bool is_damaged; // some of its pixels were made up
    bool has_alpha;  // only while it is being decoded
} dnn_image;

// What becomes of the things that a file may have besides 8-bit colours.
typedef struct {
    bool drops_alpha;     // or else transparent pixels lie on white
    bool keeps_alpha;     // as a last channel
    bool keeps_indices;   // a PNG or TIFF with a palette gives its indices, as one channel
    bool turns_only_jpeg; // the EXIF orientation of other files is ignored
    bool is_unchanged;  // as OpenCV has it: nothing is turned, and no level of grey is transparent
    bool as_opencv;     // where OpenCV differs on PNM, PFM, HDR, TIFF and 16 bits, it is followed
    bool reads_damaged; // a JPEG that has lost data, as far as it goes
    bool gives_floats;  // for a deep file, whose levels are otherwise rounded
    float low, high;    // the deep samples that become 0 and 255; both are 0 for the whole range
} dnn_image_rules;

// A part of an image, at a size that is divided by `shrink` and rounded up.
typedef struct {
    dnn_box box;
    int shrink;
} dnn_region;

// The format is told by the signature. Without a region, only the sizes are read. With one, the
// caller frees the image. On entry the region is the box that is needed, at full size, and the most
// that it may shrink; on return it is what the image holds, which may be more.
dnn_status dnn_image_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                            dnn_region *region, dnn_image *image);

typedef enum { DNN_PNG, DNN_JPEG } dnn_image_format;

// Adds a grey or RGB image to `file`. The quality is a JPEG's, from 1 to 100.
dnn_status dnn_image_encode(const dnn_image *image, dnn_image_format format, int quality,
                            FILE *file);

// Fails for sizes that no real picture has.
dnn_status dnn_image_check_size(const dnn_image *image);

// Gives uninitialised pixels to an image whose sizes are set.
dnn_status dnn_image_allocate(dnn_image *image);
void dnn_image_free(dnn_image *image);

// Fills `to` with the pixels of `from` that start at (left, top). Grey is replicated, colour
// becomes its luma, bytes become floats, and `swaps` turns RGB into BGR or back. Alpha stays last.
void dnn_image_copy(const dnn_image *to, const dnn_image *from, int left, int top, bool swaps);

// These change an image in place. The first antialiases, as Pillow's BILINEAR or BICUBIC does. The
// second blends the four nearest pixels, as OpenCV's INTER_LINEAR does.
dnn_status dnn_image_resize(dnn_image *image, int height, int width, bool is_cubic);
dnn_status dnn_image_interpolate(dnn_image *image, int height, int width);

// The same for an image of floats.
dnn_status dnn_image_resize_floats(dnn_image *image, int height, int width, bool antialias,
                                   bool is_cubic);

// Fills an image of floats with what a view shows. `source` holds the view's box.
dnn_status dnn_image_render(const dnn_image *result, const dnn_image *source, dnn_view view,
                            float fill);

static inline float dnn_image_get(const dnn_image *image, size_t element) {
    return image->holds_floats ? ((const float *)image->pixels)[element]
                               : (float)image->pixels[element];
}

static inline void dnn_image_set(const dnn_image *image, size_t element, float level) {
    if (image->holds_floats) ((float *)image->pixels)[element] = level;
    else image->pixels[element] = (uint8_t)(dnn_settle(level, false) + 0.5f);
}

static inline size_t dnn_pixel_bytes(const dnn_image *image) {
    return (size_t)image->channels * (image->holds_floats ? sizeof(float) : 1);
}

static inline size_t dnn_image_bytes(const dnn_image *image) {
    return (size_t)image->height * (size_t)image->width * dnn_pixel_bytes(image);
}

static inline dnn_region dnn_whole_region(const dnn_image *image) {
    return (dnn_region){{0, 0, image->width, image->height}, 1};
}

// A view of a whole image, with so many of its pixels to one of the result's.
static inline dnn_view dnn_plain_view(const dnn_image *image, float across, float down) {
    return (dnn_view){.box = dnn_whole_region(image).box,
                      .map = {{across, 0, 0}, {0, down, 0}},
                      .radius = {1, 1},
                      .shown = {0, 0, (float)image->width, (float)image->height}};
}
