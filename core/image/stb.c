// BMP, Radiance HDR and a GIF's first frame, through stb_image, which Darknet reads them with.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "image/codecs.h"

#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#define STBI_ONLY_BMP
#define STBI_ONLY_GIF
#define STBI_ONLY_HDR
#define STBI_NO_STDIO
#define STBI_FAILURE_USERMSG
#ifdef __clang_analyzer__
#undef STB_IMAGE_IMPLEMENTATION // the library is not ours to analyse
#undef STB_IMAGE_STATIC
#endif
#pragma GCC diagnostic ignored "-Wunused-function"
#include <stb_image.h>

// The library makes up zeros past the end of a file, so it reads through this, which notices.
typedef struct {
    const uint8_t *next;
    size_t left;
    bool is_overrun;
} cursor;

static int read_bytes(void *context, char *into, int wanted) {
    cursor *input = context;
    size_t count = dnn_min(wanted, (int64_t)input->left);
    memcpy(into, input->next, count);
    input->next += count;
    input->left -= count;
    input->is_overrun |= count == 0;
    return (int)count;
}

static void skip_bytes(void *context, int wanted) {
    cursor *input = context;
    size_t count = dnn_clamp(wanted, 0, (int64_t)input->left);
    input->next += count;
    input->left -= count;
}

static int is_at_end(void *context) { return ((cursor *)context)->left == 0; }

// The palette of an 8-bit BMP is often all greys, which is how cameras store a grey image.
static bool has_grey_palette(const uint8_t *data, size_t bytes) {
    enum { PIXELS_AT = 10, HEADER_AT = 14, BITS_AT = 28, LEAST_HEADER = 40, ENTRY = 4 };
    if (bytes < HEADER_AT + LEAST_HEADER || data[HEADER_AT] < LEAST_HEADER || data[BITS_AT] > 8)
        return false;
    size_t end = dnn_min(data[PIXELS_AT] | data[PIXELS_AT + 1] << 8, (int64_t)bytes);
    for (size_t at = HEADER_AT + data[HEADER_AT]; at + ENTRY <= end; at += ENTRY)
        if (data[at] != data[at + 1] || data[at] != data[at + 2]) return false;
    return true;
}

dnn_status dnn_stb_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    static const stbi_io_callbacks CALLBACKS = {read_bytes, skip_bytes, is_at_end};
    bool is_gif = data[0] == 'G';
    const char *name = is_gif ? "GIF" : "BMP";
    int samples;
    if (!stbi_info_from_memory(data, (int)bytes, &image->width, &image->height, &samples))
        return dnn_fail("bad %s: its header is damaged", name);
    if (image->width == 0) return dnn_fail("bad %s: the file is cut off", name);
    if (image->height < 0 && image->height > INT32_MIN) image->height *= -1; // rows from the top
    image->channels = !is_gif && has_grey_palette(data, bytes) ? 1 : 3;
    image->has_alpha = samples == 4;
    DNN_TRY(dnn_image_check_size(image));
    // A byte holds at most 8 of a BMP's pixels and 4,096 of a GIF's, so a short file claims little.
    if ((size_t)image->height * (size_t)image->width / (is_gif ? 4096 : 8) > bytes)
        return dnn_fail("bad %s: the file is cut off", name);
    if (region) {
        cursor input = {data, bytes, false};
        image->pixels = stbi_load_from_callbacks(&CALLBACKS, &input, &image->width, &image->height,
                                                 &samples, image->channels + image->has_alpha);
        if (input.is_overrun) return dnn_fail("bad %s: the file is cut off", name);
        if (!image->pixels) return dnn_fail("bad %s: %s", name, stbi_failure_reason());
    }
    return dnn_samples_to_pixels(image, rules);
}

// The library's HDR reader never ends on the zeros that it makes up, so it gets runs instead. It
// asks for a plain pixel by itself, and would not notice that only a part of it came.
static int read_hdr_bytes(void *context, char *into, int wanted) {
    enum { PIXEL = 4, LONGEST_RUN = 0xff };
    int count = read_bytes(context, into, wanted);
    if (count > 0 && (count == wanted || wanted > PIXEL)) return count;
    ((cursor *)context)->is_overrun = true;
    memset(into, LONGEST_RUN, (size_t)wanted);
    return wanted;
}

// The file holds amounts of light, and 1 is white. stb_image gives them a gamma of 2.2, and OpenCV
// none.
dnn_status dnn_hdr_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    static const stbi_io_callbacks CALLBACKS = {read_hdr_bytes, skip_bytes, is_at_end};
    enum { MOST_PIXELS_IN_A_BYTE = 16 };
    if (!stbi_info_from_memory(data, (int)bytes, &image->width, &image->height, &image->channels))
        return dnn_fail("bad HDR: its header is damaged, or it is not RGB with rows from the top");
    DNN_TRY(dnn_image_check_size(image));
    if ((size_t)image->height * (size_t)image->width / MOST_PIXELS_IN_A_BYTE > bytes)
        return dnn_fail("bad HDR: the file is cut off");
    if (!region) return DNN_OK;
    DNN_TRY(dnn_samples_allocate(image));
    cursor input = {data, bytes, false};
    int width, height, samples;
    float *light = stbi_loadf_from_callbacks(&CALLBACKS, &input, &width, &height, &samples, 3);
    bool is_whole = !input.is_overrun && light && width == image->width && height == image->height;
    for (size_t i = 0; is_whole && i < dnn_image_bytes(image); i++) {
        float share = fminf(light[i], 1);
        image->pixels[i] =
            (uint8_t)lrintf(255 * (rules->as_opencv ? share : powf(share, 1 / 2.2f)));
    }
    stbi_image_free(light);
    if (is_whole) return DNN_OK;
    return dnn_fail("bad HDR: %s",
                    input.is_overrun || light ? "the file is cut off" : stbi_failure_reason());
}
