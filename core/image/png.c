// PNG through libpng. Gamma and colour profiles are ignored, as Pillow ignores them.
#include <png.h>
#include <string.h>

#include "image/codecs.h"
#include "image/orientation.h"

typedef struct {
    const uint8_t *next;
    size_t left;
} cursor;

static void read_bytes(png_structp png, png_bytep into, size_t bytes) {
    cursor *input = png_get_io_ptr(png);
    if (bytes > input->left) png_error(png, "the file is cut off");
    memcpy(into, input->next, bytes);
    input->next += bytes;
    input->left -= bytes;
}

static void on_error(png_structp png, png_const_charp cause) {
    dnn_set_message("bad PNG: %s", cause);
    png_longjmp(png, 1);
}

// Warnings are about colour profiles, text and the like, none of which is used.
static void on_warning(png_structp png, png_const_charp cause) {}

// Deflate packs at most 1032 bytes into one, so a short file cannot claim much memory.
static void check_length(png_structp png, png_infop info) {
    const cursor *input = png_get_io_ptr(png);
    if (png_get_rowbytes(png, info) * png_get_image_height(png, info) / 1032 > input->left)
        png_error(png, "the file is cut off");
}

// The chunk may follow the pixels, where libpng would find it only by decoding them.
static dnn_orientation orientation_of(const uint8_t *data, size_t bytes) {
    enum { SIGNATURE = 8, HEAD = 8, CHECKSUM = 4 };
    dnn_orientation orientation = {0};
    for (size_t at = SIGNATURE; at + HEAD <= bytes;) {
        size_t length = png_get_uint_32(data + at);
        if (length > bytes - at - HEAD) break;
        if (memcmp(data + at + 4, "eXIf", 4) == 0)
            dnn_exif_orientation(data + at + HEAD, length, &orientation);
        at += HEAD + length + CHECKSUM;
    }
    return orientation;
}

static dnn_status read_pixels(png_structp png, png_infop info, dnn_image *image) {
    if (image->channels == 1 && png_get_color_type(png, info) == PNG_COLOR_TYPE_PALETTE)
        png_set_packing(png);
    else if (image->has_alpha || image->channels == 3) png_set_expand(png);
    else png_set_expand_gray_1_2_4_to_8(png);
    if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) png_set_swap(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    DNN_TRY(dnn_samples_allocate(image));
    for (int pass = 0; pass < passes; pass++)
        for (int y = 0; y < image->height; y++)
            png_read_row(png, image->pixels + y * png_get_rowbytes(png, info), NULL);
    return DNN_OK;
}

static dnn_status read_image(png_structp png, png_infop info, const dnn_image_rules *rules,
                             bool has_pixels, dnn_image *image) {
    // Text may unpack to gigabytes. The size has a limit of ours, in place of the library's.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_read_info(png, info);
    image->channels = png_get_color_type(png, info) & PNG_COLOR_MASK_COLOR ? 3 : 1;
    image->height = (int)png_get_image_height(png, info);
    image->width = (int)png_get_image_width(png, info);
    if (rules->is_unchanged && image->channels == 1) png_free_data(png, info, PNG_FREE_TRNS, -1);
    image->has_alpha = png_get_color_type(png, info) & PNG_COLOR_MASK_ALPHA ||
                       png_get_valid(png, info, PNG_INFO_tRNS);
    if (rules->keeps_indices && png_get_color_type(png, info) == PNG_COLOR_TYPE_PALETTE)
        image->channels = 1, image->has_alpha = false;
    image->is_deep = png_get_bit_depth(png, info) == 16;
    DNN_TRY(dnn_image_check_size(image));
    check_length(png, info);
    return has_pixels ? read_pixels(png, info, image) : DNN_OK;
}

// The jump lands in a function of its own, so that it can clobber no variable in use.
static dnn_status try_read(png_structp png, png_infop info, const dnn_image_rules *rules,
                           bool has_pixels, dnn_image *image) {
    if (setjmp(png_jmpbuf(png))) return DNN_FAILED;
    return read_image(png, info, rules, has_pixels, image);
}

dnn_status dnn_png_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, on_error, on_warning);
    if (!png) return dnn_no_host_memory();
    png_set_read_fn(png, &(cursor){data, bytes}, read_bytes);
    png_infop info = png_create_info_struct(png);
    dnn_status status =
        info ? try_read(png, info, rules, region != NULL, image) : dnn_no_host_memory();
    png_destroy_read_struct(&png, &info, NULL);
    DNN_TRY(status);
    DNN_TRY(dnn_samples_to_pixels(image, rules));
    return rules->turns_only_jpeg ? DNN_OK : dnn_image_orient(image, orientation_of(data, bytes));
}
