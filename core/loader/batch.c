#include "loader/batch.h"

#include <limits.h>
#include <stdlib.h>

#include "base/numbers.h"

enum { ALIGNMENT = 256 };

dnn_batch_layout dnn_batch_lay_out(int64_t size, const dnn_pipeline *pipeline, size_t bytes) {
    int64_t word = sizeof(int32_t);
    dnn_batch_layout at = {.draw_count = pipeline->draw_count};
    at.framings = dnn_round_up(size * (int64_t)sizeof(dnn_view), ALIGNMENT);
    at.draws = at.framings + dnn_round_up(size * (int64_t)sizeof(dnn_framing), ALIGNMENT);
    at.indices = at.draws + dnn_round_up(size * at.draw_count * word, ALIGNMENT);
    at.labels = at.indices + dnn_round_up(size * word, ALIGNMENT);
    at.pixels = at.labels + dnn_round_up(size * word, ALIGNMENT);
    at.end = at.pixels + size * dnn_round_up((int64_t)bytes, word);
    return at;
}

dnn_sample dnn_batch_sample(uint8_t *block, const dnn_batch_layout *layout, int place) {
    return (dnn_sample){
        .view = (dnn_view *)block + place,
        .framing = (dnn_framing *)(block + layout->framings) + place,
        .draws = (float *)(block + layout->draws) + place * layout->draw_count,
        .index = (int32_t *)(block + layout->indices) + place,
        .label = (int32_t *)(block + layout->labels) + place,
    };
}

static dnn_status check_label(const dnn_feeding *feeding, int label) {
    int count = feeding->class_count;
    if (count == 0 || (label >= 0 && label < count) || label == feeding->ignored) return DNN_OK;
    return dnn_fail("label %d, but there are %d classes (labels 0 to %d)", label, count, count - 1);
}

static dnn_status check_shape(const dnn_feeding *feeding, const dnn_image *shape) {
    const dnn_image *first = &feeding->first;
    if (shape->holds_floats != first->holds_floats)
        return dnn_fail("it holds %s, unlike the first record",
                        shape->holds_floats ? "floats" : "bytes");
    if (!feeding->needs_one_size ||
        (shape->height == first->height && shape->width == first->width))
        return DNN_OK;
    char name[PATH_MAX];
    dnn_records_name(feeding->records, feeding->first_index, name, sizeof name);
    return dnn_fail("it is %dx%d, but %s is %dx%d; %s", shape->width, shape->height, name,
                    first->width, first->height, feeding->size_advice);
}

static int64_t area_of(dnn_box box) {
    return (int64_t)(box.right - box.left) * (box.bottom - box.top);
}

// Samples start on whole words, since some may hold floats.
static uint8_t *reserve(dnn_batch *batch, const dnn_feeding *feeding, const dnn_image *image,
                        dnn_view *view) {
    size_t bytes = dnn_round_up((int64_t)dnn_image_bytes(image), sizeof(float));
    size_t start = atomic_fetch_add(&batch->pixel_bytes, bytes);
    view->offset = (long long)(start / (feeding->first.holds_floats ? sizeof(float) : 1));
    view->row = (long long)image->width * image->channels;
    return batch->block.data + feeding->layout.pixels + start;
}

static dnn_image part_of(const dnn_example *example, dnn_box box) {
    dnn_image part = example->shape;
    part.height = box.bottom - box.top;
    part.width = box.right - box.left;
    return part;
}

// A view that reads more than a sample has room for is resampled here, and its result is sent. Only
// a size far above the set's own, from `multiscale`, has to be made smaller and enlarged again.
static dnn_status send_result(dnn_batch *batch, const dnn_feeding *feeding,
                              const dnn_example *example, dnn_view *view, dnn_image size) {
    dnn_image part = part_of(example, view->box), result = size;
    size_t room = (size_t)feeding->capacity * dnn_pixel_bytes(&feeding->first);
    result.holds_floats = true;
    while (dnn_image_bytes(&result) > room && result.height + result.width > 2)
        result.height = (result.height + 1) / 2, result.width = (result.width + 1) / 2;
    if (dnn_image_bytes(&result) > room) return dnn_fail("the batch has no room for it");
    float across = (float)result.width / (float)size.width;
    float down = (float)result.height / (float)size.height;
    dnn_view wanted = *view;
    for (int axis = 0; axis < 2; axis++) wanted.map[axis][0] /= across, wanted.map[axis][1] /= down;
    *view = dnn_plain_view(&result, across, down);
    view->has_floats = true;
    DNN_TRY(dnn_image_allocate(&part));
    dnn_example_copy(example, wanted.box, part.pixels);
    result.pixels = reserve(batch, feeding, &result, view);
    dnn_status status = dnn_image_render(&result, &part, wanted, feeding->pipeline.fill);
    dnn_image_free(&part);
    return status;
}

static dnn_status plan(const dnn_pipeline *pipeline, const dnn_datum *datum, dnn_pick pick,
                       dnn_image *size, dnn_sample sample) {
    if (!datum->annotated.data) return dnn_pipeline_plan(pipeline, pick, size, sample);
    DNN_TRY(dnn_datum_objects(datum, NULL, 0, &pick.object_count));
    dnn_object *objects = calloc((size_t)pick.object_count + 1, sizeof *objects);
    if (!objects) return dnn_no_host_memory();
    pick.objects = objects;
    dnn_status status = dnn_datum_objects(datum, objects, pick.object_count, &pick.object_count);
    if (status == DNN_OK) status = dnn_pipeline_plan(pipeline, pick, size, sample);
    free(objects);
    return status;
}

static dnn_status fill(dnn_batch *batch, const dnn_feeding *feeding, int place,
                       dnn_example *example) {
    dnn_pick pick = batch->picks[place];
    dnn_sample sample = dnn_batch_sample(batch->block.data, &feeding->layout, place);
    dnn_view *view = sample.view;
    DNN_TRY(dnn_example_open(example, feeding->records, pick.index, &feeding->decoding));
    DNN_TRY(check_label(feeding, example->datum.label));
    DNN_TRY(check_shape(feeding, &example->shape));
    dnn_image size = example->shape;
    DNN_TRY(plan(&feeding->pipeline, &example->datum, pick, &size, sample));
    *sample.index = pick.index + 1;
    *sample.label = example->datum.label;

    int shrink = feeding->may_shrink ? (int)fminf(view->radius[0], view->radius[1]) : 1;
    DNN_TRY(dnn_example_decode(example, (dnn_region){view->box, shrink}));
    dnn_view_shrink(view, example->region.shrink);
    if (area_of(view->box) > feeding->capacity)
        return send_result(batch, feeding, example, view, size);
    dnn_image part = part_of(example, view->box);
    dnn_example_copy(example, view->box, reserve(batch, feeding, &part, view));
    return DNN_OK;
}

dnn_status dnn_batch_fill(dnn_batch *batch, const dnn_feeding *feeding, int place) {
    dnn_example example;
    dnn_status status = fill(batch, feeding, place, &example);
    dnn_example_close(&example);
    return dnn_records_blame(feeding->records, batch->picks[place].index, status);
}
