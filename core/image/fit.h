// DIGITS's ways to bring an image to a size of another aspect.
#pragma once

#include "image/image.h"

typedef enum {
    DNN_SQUASH,
    DNN_CROP,     // it is scaled until it just covers the size
    DNN_FILL,     // or until it just fits
    DNN_HALF_CROP // or by the mean of those two ratios
} dnn_resize_mode;

// The sizes that an image is scaled to, before it is framed.
dnn_image dnn_fit_size(dnn_resize_mode mode, const dnn_image *image, int height, int width);

// Cuts out an image's middle, or surrounds it with noise, which is the same every time.
dnn_status dnn_image_frame(dnn_image *image, int height, int width);
