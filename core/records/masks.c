#include "records/masks.h"

#include <stdlib.h>
#include <string.h>

enum { PLACE_BITS = 8, LONGEST_RUN = (1 << 24) - 1, SIXTEEN_TO_EIGHT = 257 };

// Samples keep their own numbers, and alpha is the last channel.
static const dnn_image_rules SAMPLES = {.keeps_alpha = true, .gives_floats = true, .high = 255};

typedef struct {
    dnn_image colours;
    dnn_image indices; // without pixels, unless the file has a palette
} mask_file;

static dnn_status decode(const dnn_example *example, mask_file *file) {
    dnn_bytes bytes = example->datum.data;
    dnn_region whole = dnn_whole_region(&example->stored);
    dnn_image_rules rules = SAMPLES;
    if (!example->datum.is_encoded) return dnn_fail("it is not an image file");
    rules.turns_only_jpeg = example->decoding->rules.turns_only_jpeg;
    DNN_TRY(dnn_image_decode(bytes.data, bytes.count, &rules, &whole, &file->colours));
    if (file->colours.channels > 4)
        return dnn_fail("it has %d channels, but a mask is grey or colour", file->colours.channels);
    rules.keeps_indices = true;
    DNN_TRY(dnn_image_decode(bytes.data, bytes.count, &rules, NULL, &file->indices));
    if (file->indices.channels == file->colours.channels) return DNN_OK;
    return dnn_image_decode(bytes.data, bytes.count, &rules, &whole, &file->indices);
}

static dnn_mask_value value_at(const mask_file *file, size_t pixel) {
    const dnn_image *image = &file->colours;
    size_t first = pixel * (size_t)image->channels;
    int32_t rgb[3];
    dnn_mask_value value = {0};
    for (int c = 0; c < 3; c++) {
        rgb[c] = (int32_t)dnn_image_get(image, first + (image->channels > 2 ? c : 0));
        value.colour = value.colour << 8 | rgb[c] / (image->is_deep ? SIXTEEN_TO_EIGHT : 1);
    }
    value.level = rgb[0] == rgb[1] && rgb[0] == rgb[2] ? rgb[0] : DNN_NO_LEVEL;
    if (image->channels % 2 == 0 && dnn_image_get(image, first + image->channels - 1) == 0)
        value = (dnn_mask_value){DNN_TRANSPARENT, 0, 0};
    if (file->indices.pixels) value.level = file->indices.pixels[pixel];
    return value;
}

// The number of pixels from `first` on that are stored alike, up to `most`.
static size_t run_length(const mask_file *file, size_t first, size_t most) {
    const dnn_image *image = file->indices.pixels ? &file->indices : &file->colours;
    size_t step = dnn_pixel_bytes(image), end = step;
    const uint8_t *bytes = image->pixels + first * step;
    while (end < most * step && bytes[end] == bytes[end - step]) end++;
    return end / step;
}

static dnn_status write_run(dnn_mask *mask, dnn_mask_value value, size_t length, FILE *out) {
    int place = 0;
    while (place < mask->value_count &&
           (mask->values[place].colour != value.colour || mask->values[place].level != value.level))
        place++;
    if (place == DNN_MOST_MASK_VALUES)
        return dnn_fail("it has over %d colours, but a mask has one for each class; save masks as "
                        "PNG, without smoothing",
                        DNN_MOST_MASK_VALUES);
    if (place == mask->value_count) mask->values[mask->value_count++] = value;
    mask->values[place].count += (int32_t)length;
    uint32_t run = (uint32_t)length << PLACE_BITS | (uint32_t)place;
    return fwrite(&run, sizeof run, 1, out) == 1 ? DNN_OK : dnn_no_host_memory();
}

static dnn_status write_runs(const mask_file *file, dnn_mask *mask, FILE *out) {
    if (mask->width > LONGEST_RUN) return dnn_fail("it is too wide for a mask");
    if (fwrite(mask, sizeof *mask, 1, out) != 1) return dnn_no_host_memory();
    size_t width = (size_t)mask->width, count = width * (size_t)mask->height;
    for (size_t at = 0, length; at < count; at += length) {
        length = run_length(file, at, width - at % width);
        DNN_TRY(write_run(mask, value_at(file, at), length, out));
    }
    return DNN_OK;
}

static dnn_status pack(const mask_file *file, dnn_packed *packed) {
    dnn_mask mask = {.height = file->colours.height,
                     .width = file->colours.width,
                     .has_palette = file->indices.pixels != NULL};
    FILE *out = open_memstream(&packed->data, &packed->bytes);
    if (!out) return dnn_no_host_memory();
    DNN_TRY(dnn_bulk_close_stream(out, write_runs(file, &mask, out)));
    if (!packed->data) return dnn_no_host_memory();
    memcpy(packed->data, &mask, sizeof mask); // Its values are known only now.
    return DNN_OK;
}

static dnn_status read_mask(dnn_example *example, int64_t place, const void *masks) {
    mask_file file = {0};
    dnn_status status = decode(example, &file);
    if (status == DNN_OK) status = pack(&file, (dnn_packed *)masks + place);
    dnn_image_free(&file.colours);
    dnn_image_free(&file.indices);
    return status;
}

dnn_status dnn_bulk_read_masks(const dnn_bulk *bulk, dnn_packed *masks) {
    return dnn_bulk_for_each(bulk, read_mask, masks);
}

// How many of `count` new places have their centres before the old place `edge` of `old`.
static int64_t places_before(int64_t edge, int64_t old, int64_t count) {
    return (2 * edge * count + old - 1) / (2 * old);
}

dnn_status dnn_mask_paint(const dnn_mask *mask, size_t bytes, const uint8_t *labels,
                          const dnn_image *image) {
    if (bytes < sizeof *mask || mask->height < 1 || mask->width < 1)
        return dnn_fail("it is no mask");
    const uint32_t *run = mask->runs, *end = run + (bytes - sizeof *mask) / sizeof *run;
    for (int64_t y = 0; y < mask->height; y++) {
        int64_t top = places_before(y, mask->height, image->height);
        int64_t rows = places_before(y + 1, mask->height, image->height) - top;
        uint8_t *row = image->pixels + top * image->width;
        for (int64_t x = 0; x < mask->width; run++) {
            if (run == end || x + (*run >> PLACE_BITS) > mask->width)
                return dnn_fail("it is no mask");
            int64_t left = places_before(x, mask->width, image->width);
            x += *run >> PLACE_BITS;
            int64_t right = places_before(x, mask->width, image->width);
            if (rows > 0) memset(row + left, labels[(uint8_t)*run], right - left);
        }
        for (int64_t i = 1; i < rows; i++) memcpy(row + i * image->width, row, image->width);
    }
    return DNN_OK;
}
