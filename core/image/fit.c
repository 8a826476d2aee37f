#include "image/fit.h"

#include <string.h>

#include "base/numbers.h"

// A side that falls short gets equal margins, so it grows by a pixel if need be.
static int scaled_side(int stored, double ratio, int wanted) {
    int side = (int)fmin(fmax(round(stored / ratio), 1), 1 << 30);
    return side < wanted ? side + (wanted - side) % 2 : side;
}

dnn_image dnn_fit_size(dnn_resize_mode mode, const dnn_image *image, int height, int width) {
    dnn_image size = {.channels = image->channels, .height = height, .width = width};
    if (mode == DNN_SQUASH) return size;
    double down = (double)image->height / height, across = (double)image->width / width;
    double ratio = (down + across) / 2;
    if (mode != DNN_HALF_CROP) ratio = mode == DNN_CROP ? fmin(down, across) : fmax(down, across);
    size.height = scaled_side(image->height, ratio, height);
    size.width = scaled_side(image->width, ratio, width);
    return size;
}

dnn_status dnn_image_frame(dnn_image *image, int height, int width) {
    if (image->height == height && image->width == width) return DNN_OK;
    dnn_image framed = *image;
    framed.height = height, framed.width = width;
    DNN_TRY(dnn_image_allocate(&framed));
    uint32_t random = 1; // Marsaglia's xorshift
    for (size_t i = 0; i < (size_t)height * (size_t)width * (size_t)image->channels; i++) {
        random ^= random << 13, random ^= random >> 17, random ^= random << 5;
        dnn_image_set(&framed, i, (float)(random % 255));
    }

    // Where a side is too long, the first end loses the odd pixel.
    int left = (image->width - width + (image->width > width)) / 2;
    int top = (image->height - height + (image->height > height)) / 2;
    size_t pixel = dnn_pixel_bytes(image), run = (size_t)dnn_min(width, image->width) * pixel;
    for (int64_t y = dnn_max(-top, 0); y < dnn_min(height, image->height - top); y++)
        memcpy(framed.pixels + (y * width + dnn_max(-left, 0)) * pixel,
               image->pixels + ((y + top) * image->width + dnn_max(left, 0)) * pixel, run);
    dnn_image_free(image);
    *image = framed;
    return DNN_OK;
}
