// JPEG through libjpeg-turbo.
#include <limits.h>
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "base/numbers.h"
#include "image/codecs.h"
#include "image/orientation.h"

enum { EXIF_MARKER = JPEG_APP0 + 1, LONGEST_SEGMENT = 0xffff, MOST_SCANS = 500 };

typedef struct {
    jmp_buf escape;
    const dnn_image_rules *rules;
    bool is_damaged;
} reading;

// Past the end of the file, the library reads an end marker of its own.
static bool is_past_end(j_common_ptr jpeg) { return jpeg->err->num_warnings > 0; }

static void on_error(j_common_ptr jpeg) {
    char cause[JMSG_LENGTH_MAX] = "the file is cut off";
    if (!is_past_end(jpeg)) jpeg->err->format_message(jpeg, cause);
    dnn_set_message("bad JPEG: %s", cause);
    longjmp(((reading *)jpeg->client_data)->escape, 1);
}

// When data is lost the library only warns, and makes up the pixels. Its other warnings, such as
// padding between segments, are common and harmless.
static bool loses_data(j_decompress_ptr jpeg, int code) {
    // A plain scan may lack just its end marker. If it lacks pixels, another warning follows.
    if (code == JWRN_JPEG_EOF)
        return jpeg->output_scan_number == 0 || jpeg->arith_code || jpeg_has_multiple_scans(jpeg);
    return code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE ||
           code == JWRN_MUST_RESYNC;
}

static void on_message(j_common_ptr jpeg, int level) {
    reading *state = jpeg->client_data;
    if (jpeg->err->msg_code == JWRN_JPEG_EOF) jpeg->err->num_warnings++;
    if (!loses_data((j_decompress_ptr)jpeg, jpeg->err->msg_code)) return;
    if (!state->rules->reads_damaged) on_error(jpeg);
    state->is_damaged = true;
}

// A scan can be a few bytes long, and still costs a pass over the whole image.
static void on_progress(j_common_ptr jpeg) {
    if (((j_decompress_ptr)jpeg)->input_scan_number <= MOST_SCANS) return;
    dnn_set_message("bad JPEG: it has over %d scans", MOST_SCANS);
    longjmp(((reading *)jpeg->client_data)->escape, 1);
}

// Huffman coding spends a bit or more on each block, so a short file cannot claim much memory.
static bool is_long_enough(j_decompress_ptr jpeg) {
    size_t blocks = (size_t)jpeg->comp_info->width_in_blocks * jpeg->comp_info->height_in_blocks;
    return jpeg->arith_code || blocks / CHAR_BIT <= jpeg->src->bytes_in_buffer;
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

// The library shrinks by 2, 4 or 8 for free. A part of a pixel is left over at the far edges, which
// must not become the near ones when the image is turned upright.
static int choose_shrink(j_decompress_ptr jpeg, dnn_orientation how, int most) {
    int shrink = (int)dnn_floor_power(dnn_clamp(most, 1, DCTSIZE));
    while ((how.mirrors_x && jpeg->image_width % shrink) ||
           (how.mirrors_y && jpeg->image_height % shrink))
        shrink /= 2;
    return shrink;
}

// Colours are interpolated between neighbours, so the columns at a cut would come out differently.
static dnn_box skip_to(j_decompress_ptr jpeg, dnn_box wanted, int shrink) {
    enum { MARGIN = 4 };
    JDIMENSION left = dnn_max(wanted.left / shrink - MARGIN, 0);
    JDIMENSION width =
        dnn_min(dnn_ceil_div(wanted.right, shrink) + MARGIN, jpeg->output_width) - left;
    jpeg_crop_scanline(jpeg, &left, &width);
    int top = wanted.top / shrink;
    if (top > 0) jpeg_skip_scanlines(jpeg, top);
    return (dnn_box){(int)left, top, (int)(left + width), (int)dnn_ceil_div(wanted.bottom, shrink)};
}

static void read_rows(j_decompress_ptr jpeg, const dnn_image *image) {
    JSAMPARRAY inks = NULL; // the library frees it
    if (jpeg->out_color_space == JCS_CMYK)
        inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * jpeg->output_width, 1);
    for (size_t y = 0; y < (size_t)image->height; y++) {
        JSAMPROW row = image->pixels + y * image->width * image->channels;
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks) inks_to_rgb(row, *inks, image->width);
    }
}

// A file without its end marker is read in full, so that no crop hides that it is cut off.
static bool has_end_marker(j_decompress_ptr jpeg) {
    const uint8_t *end = jpeg->src->next_input_byte + jpeg->src->bytes_in_buffer;
    return end[-2] == 0xff && end[-1] == JPEG_EOI;
}

static dnn_status read_pixels(j_decompress_ptr jpeg, dnn_region *region, dnn_image *image) {
    dnn_orientation how = orientation_of(jpeg);
    bool may_crop = !how.swaps_axes && !how.mirrors_x && !how.mirrors_y && has_end_marker(jpeg);
    int shrink = choose_shrink(jpeg, how, region->shrink);
    jpeg->scale_num = 1;
    jpeg->scale_denom = shrink;
    jpeg_start_decompress(jpeg);
    dnn_box box = {0, 0, (int)jpeg->output_width, (int)jpeg->output_height};
    if (may_crop) box = skip_to(jpeg, region->box, shrink);
    image->height = box.bottom - box.top;
    image->width = box.right - box.left;
    DNN_TRY(dnn_image_allocate(image));
    read_rows(jpeg, image);
    DNN_TRY(dnn_image_orient(image, how));
    *region = (dnn_region){may_crop ? box : dnn_whole_region(image).box, shrink};
    return DNN_OK;
}

static dnn_status read_image(j_decompress_ptr jpeg, dnn_region *region, dnn_image *image) {
    const reading *state = jpeg->client_data;
    if (!state->rules->is_unchanged) jpeg_save_markers(jpeg, EXIF_MARKER, LONGEST_SEGMENT);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->out_color_space == JCS_UNKNOWN)
        return dnn_fail("a JPEG of %d components is not grey, RGB or CMYK", jpeg->num_components);
    image->channels = jpeg->out_color_space == JCS_GRAYSCALE ? 1 : 3;
    image->height = (int)jpeg->image_height;
    image->width = (int)jpeg->image_width;
    DNN_TRY(dnn_image_check_size(image));
    if (!is_long_enough(jpeg)) return dnn_fail("bad JPEG: the file is cut off");
    return region ? read_pixels(jpeg, region, image)
                  : dnn_image_orient(image, orientation_of(jpeg));
}

// The jump lands in a function of its own, so that it can clobber no variable in use.
static dnn_status try_read(j_decompress_ptr jpeg, struct jpeg_progress_mgr *progress,
                           const uint8_t *data, size_t bytes, dnn_region *region,
                           dnn_image *image) {
    if (setjmp(((reading *)jpeg->client_data)->escape)) return DNN_FAILED;
    jpeg_create_decompress(jpeg);
    jpeg->progress = progress;
    jpeg_mem_src(jpeg, data, bytes);
    return read_image(jpeg, region, image);
}

dnn_status dnn_jpeg_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                           dnn_region *region, dnn_image *image) {
    reading state = {.rules = rules};
    struct jpeg_error_mgr handlers;
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&handlers), .client_data = &state};
    handlers.error_exit = on_error;
    handlers.emit_message = on_message;
    struct jpeg_progress_mgr progress = {.progress_monitor = on_progress};
    dnn_status status = try_read(&jpeg, &progress, data, bytes, region, image);
    jpeg_destroy_decompress(&jpeg);
    image->is_damaged = state.is_damaged;
    return status;
}
