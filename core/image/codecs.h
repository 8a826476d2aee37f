// The decoders behind dnn_image_decode. They start from a zeroed image, and whether they fail or
// not, the caller frees it. Only JPEG's reads a part of an image; the others leave `region` alone.
#pragma once

#include "image/image.h"

typedef dnn_status dnn_decoder(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                               dnn_region *region, dnn_image *image);

dnn_decoder dnn_bmp_decode, dnn_hdr_decode, dnn_jpeg2000_decode, dnn_sun_decode, dnn_jpeg_decode,
    dnn_png_decode, dnn_pfm_decode, dnn_pnm_decode, dnn_stb_decode, dnn_tiff_decode,
    dnn_webp_decode;

// Gives an image room for a file's samples: its channels and then any alpha, as bytes or, if it is
// deep, as uint16_t.
dnn_status dnn_samples_allocate(dnn_image *image);

// Restores the colours of samples that were stored multiplied by their alpha.
void dnn_samples_divide_by_alpha(const dnn_image *image);

// Replaces the samples by the pixels that the rules ask for. Without any, it settles the channels.
dnn_status dnn_samples_to_pixels(dnn_image *image, const dnn_image_rules *rules);
