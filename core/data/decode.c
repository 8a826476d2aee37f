// Chooses a decoder by a file's first bytes, since names lie.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/numbers.h"
#include "data/codecs.h"

typedef struct {
    const char *name;
    size_t offset;
    const char *signature;
    dnn_status (*decode)(const uint8_t *data, size_t bytes, dnn_image_part part, dnn_image *image);
} format;

// Those without a decoder are known so that an error can name them.
static const format FORMATS[] = {
    {"JPEG", 0, "\xff\xd8\xff", dnn_jpeg_decode},
    {"PNG", 0, "\x89PNG", dnn_png_decode},
    {"GIF", 0, "GIF8", NULL},
    {"BMP", 0, "BM", NULL},
    {"TIFF", 0, "II*", NULL},
    {"TIFF", 0, "MM", NULL},
    {"WebP", 8, "WEBP", NULL},
    {"HEIC or AVIF", 4, "ftyp", NULL},
};

static const format *format_of(const uint8_t *data, size_t bytes) {
    for (const format *f = FORMATS; f < FORMATS + DNN_COUNT(FORMATS); f++) {
        size_t length = strlen(f->signature);
        if (bytes >= f->offset + length && memcmp(data + f->offset, f->signature, length) == 0)
            return f;
    }
    return NULL;
}

dnn_status dnn_image_decode(const uint8_t *data, size_t bytes, dnn_image_part part,
                            dnn_image *image) {
    *image = (dnn_image){0};
    const format *found = format_of(data, bytes);
    if (!found) return dnn_fail(bytes ? "it is neither PNG nor JPEG" : "the file is empty");
    if (!found->decode) return dnn_fail("it is a %s file; convert it to PNG or JPEG", found->name);
    dnn_status status = found->decode(data, bytes, part, image);
    if (status != DNN_OK) dnn_image_free(image);
    return status;
}

static dnn_status decode_file(FILE *file, dnn_image_part part, dnn_image *image) {
    struct stat facts;
    if (fstat(fileno(file), &facts) != 0) return dnn_fail("%s", strerror(errno));
    if (!S_ISREG(facts.st_mode)) return dnn_fail("it is not a regular file");
    uint8_t *data = malloc((size_t)facts.st_size + 1);
    if (!data) return dnn_no_host_memory();
    size_t bytes = fread(data, 1, (size_t)facts.st_size, file);
    dnn_status status =
        ferror(file) ? dnn_fail("%s", strerror(errno)) : dnn_image_decode(data, bytes, part, image);
    free(data);
    return status;
}

dnn_status dnn_image_read(const char *path, dnn_image_part part, dnn_image *image) {
    FILE *file = fopen(path, "rbe");
    if (!file) return dnn_fail("%s: %s", path, strerror(errno));
    dnn_status status = decode_file(file, part, image);
    fclose(file);
    if (status != DNN_OK) dnn_set_message("%s: %s", path, dnn_message());
    return status;
}
