// JPEG through libjpeg-turbo.
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "data/codecs.h"
#include "data/orientation.h"

enum { EXIF_MARKER = JPEG_APP0 + 1, LONGEST_SEGMENT = 0xffff };

static void on_error(j_common_ptr jpeg) {
    char cause[JMSG_LENGTH_MAX] = "the file is cut off";
    if (jpeg->err->msg_code != JWRN_JPEG_EOF) jpeg->err->format_message(jpeg, cause);
    dnn_set_message("bad JPEG: %s", cause);
    longjmp(*(jmp_buf *)jpeg->client_data, 1);
}

// When data is lost the library only warns, and makes up the pixels. Its other warnings, such as
// padding between segments, are common and harmless.
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC)
        on_error(jpeg);
}

static dnn_orientation orientation_of(j_decompress_ptr jpeg) {
    dnn_orientation orientation = {0};
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next)
        if (dnn_exif_orientation(marker->data, marker->data_length, &orientation)) break;
    return orientation;
}

// Inks are stored inverted, as Adobe's programs write them: 255 is no ink.
static void inks_to_rgb(uint8_t *rgb, const uint8_t *inks, int width) {
    for (int x = 0; x < width; x++, inks += 4)
        for (int c = 0; c < 3; c++) *rgb++ = (uint8_t)((inks[c] * inks[3] + 127) / 255);
}

static dnn_status read_pixels(j_decompress_ptr jpeg, dnn_image *image) {
    DNN_TRY(dnn_image_allocate(image));
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = NULL; // the library frees it
    if (jpeg->out_color_space == JCS_CMYK)
        inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * jpeg->output_width, 1);
    for (size_t y = 0; y < jpeg->output_height; y++) {
        JSAMPROW row = image->pixels + y * image->width * image->channels;
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks) inks_to_rgb(row, *inks, image->width);
    }
    return DNN_OK;
}

static dnn_status read_image(j_decompress_ptr jpeg, dnn_image_part part, dnn_image *image) {
    jpeg_save_markers(jpeg, EXIF_MARKER, LONGEST_SEGMENT);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->out_color_space == JCS_UNKNOWN)
        return dnn_fail("a JPEG of %d components is not grey, RGB or CMYK", jpeg->num_components);
    image->channels = jpeg->out_color_space == JCS_GRAYSCALE ? 1 : 3;
    image->height = (int)jpeg->image_height;
    image->width = (int)jpeg->image_width;
    DNN_TRY(part == DNN_IMAGE_HEADER ? dnn_image_check_size(image) : read_pixels(jpeg, image));
    return dnn_image_orient(image, orientation_of(jpeg));
}

// The jump lands in a function of its own, so that it can clobber no variable in use.
static dnn_status try_read(j_decompress_ptr jpeg, const uint8_t *data, size_t bytes,
                           dnn_image_part part, dnn_image *image) {
    if (setjmp(*(jmp_buf *)jpeg->client_data)) return DNN_FAILED;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, data, bytes);
    return read_image(jpeg, part, image);
}

dnn_status dnn_jpeg_decode(const uint8_t *data, size_t bytes, dnn_image_part part,
                           dnn_image *image) {
    jmp_buf escape;
    struct jpeg_error_mgr handlers;
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&handlers), .client_data = &escape};
    handlers.error_exit = on_error;
    handlers.emit_message = on_message;
    dnn_status status = try_read(&jpeg, data, bytes, part, image);
    jpeg_destroy_decompress(&jpeg);
    return status;
}
