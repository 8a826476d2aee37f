#include "records/bulk.h"

#include <stdlib.h>
#include <string.h>

#include "base/threads.h"

dnn_status dnn_bulk_for_each(const dnn_bulk *bulk, dnn_bulk_task *perform, const void *context) {
    int lost = 0;
#pragma omp parallel for schedule(dynamic) num_threads(dnn_thread_count()) reduction(+ : lost) if (bulk->count > 1)
    for (int64_t i = 0; i < bulk->count; i++) {
        dnn_example example;
        int64_t index = bulk->indices[i] - 1;
        dnn_status status = dnn_example_open(&example, bulk->records, index, &bulk->decoding);
        if (status == DNN_OK) status = perform(&example, i, context);
        dnn_example_close(&example);
        if (dnn_records_blame(bulk->records, index, status) == DNN_OK) continue;
        bulk->faults[i] = strdup(dnn_message());
        lost += !bulk->faults[i];
    }
    return lost ? dnn_no_host_memory() : DNN_OK;
}

static dnn_status add_up(dnn_example *example, double *sums) {
    dnn_image image;
    DNN_TRY(dnn_example_load(example, &image));
    size_t channels = (size_t)image.channels, count = channels * image.height * image.width;
    for (size_t c = 0; c < channels; c++) {
        double sum = 0, squares = 0;
        for (size_t i = c; i < count; i += channels) {
            double x = dnn_image_get(&image, i);
            sum += x;
            squares += x * x;
        }
        sums[c] = sum;
        sums[channels + c] = squares;
    }
    dnn_image_free(&image);
    return DNN_OK;
}

typedef struct {
    dnn_facts *facts;
    double *sums;
} surveying;

static dnn_status survey(dnn_example *example, int64_t place, const void *context) {
    const surveying *job = context;
    const dnn_image *shape = &example->shape;
    if (job->sums) DNN_TRY(add_up(example, job->sums + place * 2 * shape->channels));
    job->facts[place] = (dnn_facts){example->stored.channels,
                                    shape->height,
                                    shape->width,
                                    example->datum.label,
                                    shape->holds_floats,
                                    example->datum.is_encoded,
                                    shape->is_deep};
    return DNN_OK;
}

dnn_status dnn_bulk_survey(const dnn_bulk *bulk, dnn_facts *facts, double *sums) {
    memset(facts, 0, bulk->count * sizeof *facts);
    if (sums) memset(sums, 0, bulk->count * 2 * bulk->decoding.channels * sizeof *sums);
    return dnn_bulk_for_each(bulk, survey, &(surveying){facts, sums});
}

typedef struct {
    const dnn_facts *facts;
    const int64_t *starts;
    uint8_t *pixels;
} decoding;

static dnn_status decode(dnn_example *example, int64_t place, const void *context) {
    const decoding *job = context;
    const dnn_image *shape = &example->shape;
    const dnn_facts *facts = &job->facts[place];
    if (shape->holds_floats != job->facts->holds_floats)
        return dnn_fail("it holds %s, unlike the first record",
                        shape->holds_floats ? "floats" : "bytes");
    if (shape->height != facts->height || shape->width != facts->width)
        return dnn_fail("it changed while it was being read");
    dnn_region whole = dnn_whole_region(shape);
    DNN_TRY(dnn_example_decode(example, whole));
    dnn_example_copy(example, whole.box, job->pixels + job->starts[place]);
    return DNN_OK;
}

dnn_status dnn_bulk_decode(const dnn_bulk *bulk, const dnn_facts *facts, const int64_t *starts,
                           uint8_t *pixels) {
    return dnn_bulk_for_each(bulk, decode, &(decoding){facts, starts, pixels});
}

typedef struct {
    const int32_t *labels;
    dnn_packing packing;
    int quality;
    dnn_packed *datums;
} packing;

dnn_status dnn_bulk_close_stream(FILE *stream, dnn_status status) {
    bool has_failed = ferror(stream);
    has_failed |= fclose(stream) != 0;
    return status == DNN_OK && has_failed ? dnn_no_host_memory() : status;
}

static dnn_status write_encoded(const dnn_image *image, const packing *job, int label, FILE *out) {
    dnn_packed file = {0};
    FILE *stream = open_memstream(&file.data, &file.bytes);
    if (!stream) return dnn_no_host_memory();
    dnn_status status = dnn_bulk_close_stream(
        stream, dnn_image_encode(image, (dnn_image_format)job->packing, job->quality, stream));
    if (status == DNN_OK)
        dnn_datum_write_encoded((dnn_bytes){(uint8_t *)file.data, file.bytes}, label, out);
    free(file.data);
    return status;
}

static dnn_status write_datum(const dnn_example *example, const dnn_image *image,
                              const packing *job, int label, FILE *out) {
    if (image->holds_floats) return dnn_fail("it holds floats, which cannot be stored as an image");
    if (job->packing == DNN_AS_PNG || job->packing == DNN_AS_JPEG)
        return write_encoded(image, job, label, out);
    bool is_encoded = example->datum.is_encoded;
    if (job->packing == DNN_AS_IS && is_encoded)
        dnn_datum_write_encoded(example->datum.data, label, out);
    else dnn_datum_write_raw(image, is_encoded || example->decoding->swaps_raw, label, out);
    return DNN_OK;
}

// Even a file that is stored as it is gets decoded, so that no broken one gets in.
static dnn_status pack(dnn_example *example, int64_t place, const void *context) {
    const packing *job = context;
    dnn_image image;
    DNN_TRY(dnn_example_load(example, &image));
    FILE *out = open_memstream(&job->datums[place].data, &job->datums[place].bytes);
    dnn_status status =
        out ? dnn_bulk_close_stream(out, write_datum(example, &image, job, job->labels[place], out))
            : dnn_no_host_memory();
    dnn_image_free(&image);
    return status;
}

dnn_status dnn_bulk_pack(const dnn_bulk *bulk, const int32_t *labels, dnn_packing as, int quality,
                         dnn_packed *datums) {
    return dnn_bulk_for_each(bulk, pack, &(packing){labels, as, quality, datums});
}
