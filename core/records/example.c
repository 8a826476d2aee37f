#include "records/example.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

static bool is_picture(int channels) { return channels == 1 || channels == 3; }

static bool is_resized(const dnn_example *example) {
    return example->shape.height != example->stored.height ||
           example->shape.width != example->stored.width;
}

static bool swaps(const dnn_example *example) {
    const dnn_decoding *decoding = example->decoding;
    if (example->stored.holds_floats) return false;
    if (example->datum.is_encoded) return decoding->swaps_encoded;
    return decoding->swaps_raw && example->stored.channels == 3;
}

static dnn_status find_shape(dnn_example *example) {
    const dnn_decoding *decoding = example->decoding;
    dnn_image stored = example->stored, *shape = &example->shape;
    *shape = stored;
    shape->holds_floats |= decoding->rules.gives_floats;
    if (decoding->channels) shape->channels = decoding->channels;
    if (decoding->height) shape->height = decoding->height, shape->width = decoding->width;
    if (decoding->short_side) {
        int64_t side = dnn_min(stored.height, stored.width), wanted = decoding->short_side;
        shape->height = (int)dnn_min(stored.height * wanted / side, INT32_MAX);
        shape->width = (int)dnn_min(stored.width * wanted / side, INT32_MAX);
    }
    bool converts =
        is_picture(shape->channels) && is_picture(stored.channels) && !stored.holds_floats;
    converts |= decoding->rules.is_unchanged && stored.channels == 2 && shape->channels == 4 &&
                example->datum.is_encoded && !shape->holds_floats;
    if (shape->channels != stored.channels && !converts)
        return dnn_fail("it has %d channels, but the set has %d", stored.channels, shape->channels);
    if (stored.holds_floats && is_resized(example))
        return dnn_fail("floats cannot be resized as they are read; use a step of set:augment");
    return dnn_image_check_size(shape);
}

dnn_status dnn_example_open(dnn_example *example, const dnn_records *records, int64_t index,
                            const dnn_decoding *decoding) {
    *example = (dnn_example){.records = records, .index = index, .decoding = decoding};
    const dnn_datum *datum = &example->datum;
    DNN_TRY(dnn_records_read(records, index, &example->datum, &example->owned));
    if (!datum->is_encoded) example->stored = dnn_datum_shape(datum);
    else
        DNN_TRY(dnn_image_decode(datum->data.data, datum->data.count, &decoding->rules, NULL,
                                 &example->stored));
    return find_shape(example);
}

void dnn_example_close(dnn_example *example) {
    dnn_image_free(&example->image);
    free(example->owned);
}

static dnn_status make_grey(dnn_image *image, bool is_bgr) {
    dnn_image grey = *image;
    grey.channels = 1;
    DNN_TRY(dnn_image_allocate(&grey));
    dnn_image_copy(&grey, image, 0, 0, is_bgr);
    dnn_image_free(image);
    *image = grey;
    return DNN_OK;
}

// Gives each pixel libpng's grey in all three channels, which any later conversion keeps.
static void truncate_grey(const dnn_example *example) {
    const dnn_image *image = &example->image;
    const uint8_t *file = example->datum.data.data;
    if (!example->datum.is_encoded || file[0] != 0x89 || dnn_pixel_bytes(image) != 3) return;
    uint8_t *pixel = image->pixels;
    for (size_t i = 0; i < (size_t)image->height * (size_t)image->width; i++, pixel += 3)
        memset(pixel, (9797 * pixel[0] + 19234 * pixel[1] + 3737 * pixel[2]) >> 15, 3);
}

static dnn_status scale(dnn_image *image, int height, int width, const dnn_decoding *how) {
    if (image->holds_floats)
        return dnn_image_resize_floats(image, height, width, how->antialias, how->is_cubic);
    if (how->antialias) return dnn_image_resize(image, height, width, how->is_cubic);
    return dnn_image_interpolate(image, height, width);
}

static dnn_status resize(dnn_example *example) {
    const dnn_image *shape = &example->shape;
    example->region = dnn_whole_region(shape);
    if (shape->channels < example->image.channels)
        DNN_TRY(make_grey(&example->image, swaps(example)));
    const dnn_decoding *how = example->decoding;
    dnn_image *image = &example->image;
    dnn_image size = dnn_fit_size(how->resize_mode, image, shape->height, shape->width);
    DNN_TRY(dnn_image_check_size(&size));
    DNN_TRY(scale(image, size.height, size.width, how));
    return dnn_image_frame(image, shape->height, shape->width);
}

dnn_status dnn_example_decode(dnn_example *example, dnn_region wanted) {
    const dnn_datum *datum = &example->datum;
    dnn_region *region = &example->region;
    *region = is_resized(example) ? dnn_whole_region(&example->stored) : wanted;
    if (!datum->is_encoded) DNN_TRY(dnn_datum_unpack(datum, region, &example->image));
    else
        DNN_TRY(dnn_image_decode(datum->data.data, datum->data.count, &example->decoding->rules,
                                 region, &example->image));
    if (example->image.is_damaged) dnn_records_note_damage(example->records, example->index);
    if (example->decoding->truncates_grey && example->shape.channels == 1) truncate_grey(example);
    return is_resized(example) ? resize(example) : DNN_OK;
}

void dnn_example_copy(const dnn_example *example, dnn_box box, void *pixels) {
    dnn_image part = example->shape;
    part.height = box.bottom - box.top;
    part.width = box.right - box.left;
    part.pixels = pixels;
    dnn_image_copy(&part, &example->image, box.left - example->region.box.left,
                   box.top - example->region.box.top, swaps(example));
}

dnn_status dnn_example_load(dnn_example *example, dnn_image *image) {
    *image = example->shape;
    dnn_region whole = dnn_whole_region(image);
    DNN_TRY(dnn_example_decode(example, whole));
    DNN_TRY(dnn_image_allocate(image));
    dnn_example_copy(example, whole.box, image->pixels);
    return DNN_OK;
}
