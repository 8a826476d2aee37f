#include "data/image.h"

#include <stdlib.h>
#include <string.h>

// A gigabyte at four bytes each, and more than any camera has.
static const int64_t MOST_PIXELS = (int64_t)1 << 28;

dnn_status dnn_image_check_size(const dnn_image *image) {
    if (image->height > 0 && image->width > 0 && image->height <= MOST_PIXELS / image->width)
        return DNN_OK;
    return dnn_fail("an image of %dx%d is outside the limit of %d million pixels", image->width,
                    image->height, (int)(MOST_PIXELS / 1000000));
}

dnn_status dnn_image_allocate(dnn_image *image) {
    DNN_TRY(dnn_image_check_size(image));
    image->pixels = malloc(dnn_image_bytes(image));
    return image->pixels ? DNN_OK : dnn_no_host_memory();
}

void dnn_image_free(dnn_image *image) {
    free(image->pixels);
    image->pixels = NULL;
}

// The weights of ITU-R BT.601, in 16-bit fixed point.
static uint8_t luma(const uint8_t *rgb) {
    return (uint8_t)((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + (1 << 15)) >> 16);
}

void dnn_image_convert(const dnn_image *to, const dnn_image *from) {
    size_t count = (size_t)to->height * (size_t)to->width;
    if (to->channels == from->channels) memcpy(to->pixels, from->pixels, dnn_image_bytes(to));
    else if (to->channels == 1)
        for (size_t i = 0; i < count; i++) to->pixels[i] = luma(from->pixels + 3 * i);
    else
        for (size_t i = 0; i < count; i++) memset(to->pixels + 3 * i, from->pixels[i], 3);
}
