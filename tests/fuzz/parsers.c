// libFuzzer's target for the parsers in C. $FUZZ_PARSER names one, and the seeds are those of the
// reader of that name in readers.lua. A sound record is then decoded as the loader would.
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "image/orientation.h"
#include "records/example.h"

enum { MOST_PIXELS = 1 << 18 }; // more would be slow, and no different

static void decode(const dnn_records *records, int64_t index, const dnn_decoding *decoding) {
    dnn_example example;
    dnn_image image = {0};
    if (dnn_example_open(&example, records, index, decoding) == DNN_OK &&
        (int64_t)example.stored.height * example.stored.width <= MOST_PIXELS)
        dnn_example_load(&example, &image);
    dnn_image_free(&image);
    dnn_example_close(&example);
}

static void decode_in_every_way(const dnn_records *records, int64_t index) {
    static const dnn_decoding decodings[] = {
        {0},
        {.channels = 1, .height = 5, .width = 7, .truncates_grey = true},
        {.channels = 3, .height = 3, .width = 2, .antialias = true, .swaps_raw = true},
    };
    for (int i = 0; i < DNN_COUNT(decodings); i++) decode(records, index, &decodings[i]);
}

// A database in memory is enough to make the records parse a Datum.
static void parse_datum(const uint8_t *data, size_t bytes) {
    dnn_entry entry = {"", data, 0, (uint32_t)bytes, DNN_SOUND};
    decode_in_every_way(&(dnn_records){.count = 1, .entries = &entry, .env = (void *)&entry}, 0);
    dnn_datum datum;
    dnn_object objects[2];
    int count;
    if (dnn_datum_parse((dnn_bytes){data, bytes}, &datum) == DNN_OK)
        (void)dnn_datum_objects(&datum, objects, 2, &count);
}

// Asks for the lower right quarter at half the size, which JPEG's decoder cuts out by itself.
static void parse_image(const uint8_t *data, size_t bytes) {
    dnn_image image;
    dnn_image_rules rules = {.gives_floats = bytes % 2, .high = 4095};
    dnn_exif_orientation(data, bytes, &(dnn_orientation){0});
    if (dnn_image_decode(data, bytes, &rules, NULL, &image) != DNN_OK) return;
    if ((int64_t)image.height * image.width * image.channels > 3 * MOST_PIXELS) return;
    dnn_region regions[] = {dnn_whole_region(&image),
                            {{image.width / 2, image.height / 2, image.width, image.height}, 2}};
    for (int i = 0; i < DNN_COUNT(regions); i++) {
        dnn_image_decode(data, bytes, &rules, &regions[i], &image);
        dnn_image_free(&image);
    }
}

static void parse_lmdb(const uint8_t *data, size_t bytes) {
    remove("input.mdb"); // overwriting it would wait for the disk
    FILE *file = fopen("input.mdb", "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) != 0) abort();
    dnn_records records = {0};
    if (dnn_records_of_lmdb(&records, "input.mdb", true) == DNN_OK)
        for (int64_t i = 0; i < records.count; i++) {
            dnn_records_blame(&records, i, DNN_FAILED); // reads the key
            decode(&records, i, &(dnn_decoding){0});
        }
    dnn_records_close(&records);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    const char *name = getenv("FUZZ_PARSER");
    if (strcmp(name, "datum") == 0) parse_datum(data, bytes);
    else if (strcmp(name, "lmdb") == 0) parse_lmdb(data, bytes);
    else parse_image(data, bytes);
    return 0;
}
