// Two old formats with runs of equal bytes, which OpenCV reads and stb_image does not: Sun's raster
// files, and BMPs that are compressed.
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "image/codecs.h"

typedef struct {
    const uint8_t *next, *end;
} cursor;

typedef struct {
    uint8_t colours[256][3];
    bool is_grey;
} palette;

// A run of a few bytes gives at most this many pixels, so a short file cannot claim much memory.
enum { MOST_PIXELS_PER_BYTE = 1 << 12 };

// Gives -1 past the end.
static int take(cursor *input) { return input->next < input->end ? *input->next++ : -1; }

static uint32_t little(const uint8_t *at) {
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

static uint32_t big(const uint8_t *at) { return __builtin_bswap32(little(at)); }

// The channels of an entry lie `apart` bytes from each other, and the entries `step`.
static palette read_palette(const uint8_t *red, int count, ptrdiff_t step, ptrdiff_t apart) {
    palette result = {.is_grey = true};
    for (int i = 0; i < count; i++, red += step) {
        for (int c = 0; c < 3; c++) result.colours[i][c] = red[c * apart];
        result.is_grey &= red[0] == red[apart] && red[0] == red[2 * apart];
    }
    return result;
}

static void paint(const dnn_image *image, int64_t x, int64_t y, const uint8_t *colour) {
    if (x < image->width && y >= 0)
        memcpy(image->pixels + (y * image->width + x) * image->channels, colour, image->channels);
}

static dnn_status check_claim(const dnn_image *image, size_t bytes, const char *name) {
    DNN_TRY(dnn_image_check_size(image));
    if ((size_t)image->height * (size_t)image->width / MOST_PIXELS_PER_BYTE <= bytes) return DNN_OK;
    return dnn_fail("bad %s: the file is cut off", name);
}

// Of a byte with two indices, the high one comes first.
static int index_at(int byte, int bits, int place) {
    return bits == 8 ? byte : byte >> (place % 2 ? 0 : 4) & 15;
}

// The rows run from the bottom. Pixels that are skipped have the first colour.
static dnn_status unpack_bmp(cursor input, int bits, const palette *table, const dnn_image *image) {
    enum { END_OF_ROW, END_OF_IMAGE, JUMP };
    for (int64_t i = 0; i < (int64_t)image->height * image->width; i++)
        paint(image, i % image->width, i / image->width, table->colours[0]);
    for (int64_t x = 0, y = image->height - 1; y >= 0;) {
        int count = take(&input), code = take(&input);
        int stored = code == JUMP ? 2 : (int)dnn_round_up((int64_t)code * bits, 16) / 8;
        if (code < 0 || (count == 0 && code >= JUMP && input.end - input.next < stored))
            return dnn_fail("bad BMP: the file is cut off");
        for (int i = 0; i < count; i++)
            paint(image, x++, y, table->colours[index_at(code, bits, i)]);
        if (count > 0) continue;
        if (code == END_OF_IMAGE) break;
        if (code == END_OF_ROW) x = 0, y--;
        if (code == JUMP) x += input.next[0], y -= input.next[1];
        for (int i = 0; code > JUMP && i < code; i++)
            paint(image, x++, y, table->colours[index_at(input.next[i * bits / 8], bits, i)]);
        if (code >= JUMP) input.next += stored;
    }
    return DNN_OK;
}

dnn_status dnn_bmp_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    enum { PIXELS_AT = 10, HEADER_AT = 14, WIDTH_AT = 18, HEIGHT_AT = 22, PACKING_AT = 30 };
    enum { LEAST_HEADER = 40, ENTRY = 4, RUNS_OF_8 = 1, RUNS_OF_4 = 2 };
    bool has_packing =
        bytes >= HEADER_AT + LEAST_HEADER && little(data + HEADER_AT) >= LEAST_HEADER;
    uint32_t packing = has_packing ? little(data + PACKING_AT) : 0;
    if (packing != RUNS_OF_8 && packing != RUNS_OF_4)
        return dnn_stb_decode(data, bytes, rules, region, image);
    size_t table_at = HEADER_AT + (size_t)little(data + HEADER_AT);
    size_t pixels_at = little(data + PIXELS_AT);
    if (table_at > pixels_at || pixels_at > bytes)
        return dnn_fail("bad BMP: its header is damaged");
    int count = (int)dnn_min((int64_t)(pixels_at - table_at) / ENTRY, 256);
    palette table = read_palette(data + table_at + 2, count, ENTRY, -1);
    image->channels = table.is_grey ? 1 : 3;
    image->width = (int)little(data + WIDTH_AT);
    image->height = (int)little(data + HEIGHT_AT);
    DNN_TRY(check_claim(image, bytes, "BMP"));
    if (!region) return DNN_OK;
    DNN_TRY(dnn_image_allocate(image));
    cursor input = {data + pixels_at, data + bytes};
    return unpack_bmp(input, packing == RUNS_OF_8 ? 8 : 4, &table, image);
}

typedef struct {
    cursor input;
    int bits, type;
    int repeats, byte; // what is left of a run
} raster;

enum { WITH_RUNS = 2, IN_RGB_ORDER = 3 };

static int take_raster_byte(raster *file) {
    enum { ESCAPE = 0x80 };
    if (file->repeats > 0) return file->repeats--, file->byte;
    int byte = take(&file->input);
    if (file->type != WITH_RUNS || byte != ESCAPE) return byte;
    file->repeats = take(&file->input);
    return file->byte = file->repeats == 0 ? ESCAPE : take(&file->input);
}

// A row is padded to an even number of bytes. Of a pixel's four, the first is unused.
static dnn_status unpack_raster(raster *file, const palette *table, const dnn_image *image,
                                uint8_t *row, size_t row_bytes) {
    for (int y = 0; y < image->height; y++) {
        for (size_t i = 0; i < row_bytes; i++) {
            int byte = take_raster_byte(file);
            if (byte < 0) return dnn_fail("bad Sun raster: the file is cut off");
            row[i] = (uint8_t)byte;
        }
        for (int64_t x = 0; x < image->width; x++) {
            const uint8_t *at = row + x * file->bits / 8 + (file->bits == 32);
            if (file->bits == 1) paint(image, x, y, table->colours[*at >> (7 - x % 8) & 1]);
            else if (file->bits == 8) paint(image, x, y, table->colours[*at]);
            else
                paint(image, x, y,
                      file->type == IN_RGB_ORDER ? at : (uint8_t[]){at[2], at[1], at[0]});
        }
    }
    return DNN_OK;
}

dnn_status dnn_sun_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    enum {
        WIDTH_AT = 4,
        HEIGHT_AT = 8,
        BITS_AT = 12,
        TYPE_AT = 20,
        MAP_BYTES_AT = 28,
        HEADER = 32
    };
    if (bytes < HEADER) return dnn_fail("bad Sun raster: the file is cut off");
    uint32_t bits = big(data + BITS_AT), type = big(data + TYPE_AT), map = big(data + MAP_BYTES_AT);
    bool is_known = (bits == 1 || bits == 8 || bits == 24 || bits == 32) && type <= IN_RGB_ORDER;
    if (!is_known || map > 3 * 256 || map > bytes - HEADER)
        return dnn_fail("bad Sun raster: its header is damaged");
    palette table = read_palette(data + HEADER, (int)map / 3, 1, map / 3);
    for (int i = 0; map == 0 && i < 256; i++) memset(table.colours[i], bits == 1 && i ? 255 : i, 3);
    image->channels = bits <= 8 && table.is_grey ? 1 : 3;
    image->width = (int)big(data + WIDTH_AT);
    image->height = (int)big(data + HEIGHT_AT);
    DNN_TRY(check_claim(image, bytes, "Sun raster"));
    if (!region) return DNN_OK;
    DNN_TRY(dnn_image_allocate(image));
    size_t row_bytes = dnn_round_up((int64_t)image->width * bits, 16) / 8;
    uint8_t *row = calloc(row_bytes, 1);
    if (!row) return dnn_no_host_memory();
    raster file = {{data + HEADER + map, data + bytes}, (int)bits, (int)type, 0, 0};
    dnn_status status = unpack_raster(&file, &table, image, row, row_bytes);
    free(row);
    return status;
}
