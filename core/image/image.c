#include "image/image.h"

#include <stdlib.h>
#include <string.h>

// A gigabyte at four bytes each, and more than any camera has.
static const int64_t MOST_PIXELS = (int64_t)1 << 28;

dnn_status dnn_image_check_size(const dnn_image *image) {
    if (image->height > 0 && image->width > 0 && image->height <= MOST_PIXELS / image->width) {
        int64_t pixels = (int64_t)image->height * image->width;
        if (pixels * image->channels <= 4 * MOST_PIXELS) return DNN_OK;
        return dnn_fail("an image of %d channels is too large at %dx%d", image->channels,
                        image->width, image->height);
    }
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
static uint8_t luma(const uint8_t *pixel, bool is_bgr) {
    int red = pixel[is_bgr ? 2 : 0], blue = pixel[is_bgr ? 0 : 2];
    return (uint8_t)((19595 * red + 38470 * pixel[1] + 7471 * blue + (1 << 15)) >> 16);
}

static void copy_bytes(uint8_t *out, const uint8_t *in, const dnn_image *to, const dnn_image *from,
                       bool swaps) {
    size_t width = (size_t)to->width;
    if (to->channels < from->channels)
        for (size_t x = 0; x < width; x++) out[x] = luma(in + 3 * x, swaps);
    else if (to->channels == 4 && from->channels == 2)
        for (size_t x = 0; x < width; x++)
            memset(out + 4 * x, in[2 * x], 3), out[4 * x + 3] = in[2 * x + 1];
    else if (to->channels > from->channels)
        for (size_t x = 0; x < width; x++) memset(out + 3 * x, in[x], 3);
    else if (swaps && dnn_pixel_bytes(to) == 3)
        for (size_t i = 0; i < 3 * width; i += 3)
            out[i] = in[i + 2], out[i + 1] = in[i + 1], out[i + 2] = in[i];
    else if (swaps && to->channels == 4)
        for (size_t i = 0; i < 4 * width; i += 4)
            out[i] = in[i + 2], out[i + 1] = in[i + 1], out[i + 2] = in[i], out[i + 3] = in[i + 3];
    else memcpy(out, in, width * dnn_pixel_bytes(to));
}

static void copy_floats(const dnn_image *to, size_t out, const dnn_image *from, size_t in,
                        bool swaps) {
    static const float LUMA[] = {0.299f, 0.587f, 0.114f};
    for (int x = 0; x < to->width; x++, in += from->channels) {
        if (to->channels < from->channels) {
            float grey = 0;
            for (int c = 0; c < 3; c++)
                grey += LUMA[swaps ? 2 - c : c] * dnn_image_get(from, in + c);
            dnn_image_set(to, out++, grey);
            continue;
        }
        for (int c = 0; c < to->channels; c++) {
            int own = swaps && from->channels == 3 ? 2 - c : c;
            dnn_image_set(to, out++, dnn_image_get(from, in + (from->channels == 1 ? 0 : own)));
        }
    }
}

void dnn_image_copy(const dnn_image *to, const dnn_image *from, int left, int top, bool swaps) {
    for (size_t y = 0; y < (size_t)to->height; y++) {
        size_t out = y * to->width * to->channels;
        size_t in = ((top + y) * from->width + left) * from->channels;
        if (to->holds_floats || from->holds_floats) copy_floats(to, out, from, in, swaps);
        else copy_bytes(to->pixels + out, from->pixels + in, to, from, swaps);
    }
}
