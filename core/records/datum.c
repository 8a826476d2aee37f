#include "records/datum.h"

#include <string.h>

enum { CHANNELS = 1, HEIGHT, WIDTH, DATA, LABEL, FLOAT_DATA, ENCODED };
enum { DATUM = 1, GROUP = 3 };                // of an AnnotatedDatum
enum { GROUP_LABEL = 1, ANNOTATION };         // of a group
enum { INSTANCE = 1, BOX };                   // of an annotation
enum { LEFT = 1, BOTTOM = 4, DIFFICULT = 6 }; // of its box
enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };

typedef struct {
    uint64_t id, number;
    dnn_bytes bytes; // unless it is a varint
} field;

static bool take_varint(dnn_bytes *rest, uint64_t *number) {
    *number = 0;
    for (int shift = 0; shift < 64 && rest->count > 0; shift += 7) {
        uint8_t byte = *rest->data++;
        rest->count--;
        *number |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static bool take_field(dnn_bytes *rest, field *out) {
    uint64_t tag, length;
    if (!take_varint(rest, &tag)) return false;
    *out = (field){.id = tag >> 3};
    switch (tag & 7) {
    case VARINT: return take_varint(rest, &out->number);
    case FIXED64: length = 8; break;
    case FIXED32: length = 4; break;
    case DELIMITED:
        if (!take_varint(rest, &length)) return false;
        break;
    default: return false;
    }
    if (length > rest->count) return false;
    out->bytes = (dnn_bytes){rest->data, length};
    *rest = (dnn_bytes){rest->data + length, rest->count - length};
    return true;
}

static dnn_status check_sizes(const dnn_datum *datum) {
    size_t held = datum->data.count ? datum->data.count : datum->float_count;
    if (held == 0) return dnn_fail("it is not a Caffe Datum, or holds no data");
    if (datum->channels > 0 && datum->height > 0 && datum->width > 0 &&
        (double)datum->channels * datum->height * datum->width == (double)held)
        return DNN_OK;
    return dnn_fail("the Datum says that it is [%d, %d, %d], but holds %zu %s", datum->channels,
                    datum->height, datum->width, held, datum->data.count ? "bytes" : "floats");
}

// The last field with that id, or zeros.
static field find_field(dnn_bytes message, uint64_t id) {
    field found = {0};
    for (field next; take_field(&message, &next);)
        if (next.id == id) found = next;
    return found;
}

dnn_status dnn_datum_parse(dnn_bytes message, dnn_datum *datum) {
    *datum = (dnn_datum){0};
    // A Datum's own first field is a number, so one that holds bytes tells an AnnotatedDatum.
    if (message.count > 0 && message.data[0] == (DATUM << 3 | DELIMITED)) {
        datum->annotated = message;
        message = find_field(message, DATUM).bytes;
    }
    datum->message = message;
    for (field next; message.count > 0;) {
        if (!take_field(&message, &next)) return dnn_fail("it is not a Caffe Datum, or is damaged");
        switch (next.id) {
        case CHANNELS: datum->channels = (int)next.number; break;
        case HEIGHT: datum->height = (int)next.number; break;
        case WIDTH: datum->width = (int)next.number; break;
        case DATA: datum->data = next.bytes; break;
        case LABEL: datum->label = (int)next.number; break;
        case FLOAT_DATA: datum->float_count += next.bytes.count / sizeof(float); break;
        case ENCODED: datum->is_encoded = next.number != 0; break;
        default: break;
        }
    }
    return datum->is_encoded ? DNN_OK : check_sizes(datum);
}

static dnn_object read_object(dnn_bytes annotation, int label) {
    dnn_object object = {.label = (float)label,
                         .instance = (float)(int)find_field(annotation, INSTANCE).number};
    dnn_bytes box = find_field(annotation, BOX).bytes;
    for (field next; take_field(&box, &next);) {
        if (next.id >= LEFT && next.id <= BOTTOM && next.bytes.count == sizeof(float))
            memcpy(&object.box[next.id - LEFT], next.bytes.data, sizeof(float));
        if (next.id == DIFFICULT) object.is_difficult = next.number != 0;
    }
    return object;
}

dnn_status dnn_datum_objects(const dnn_datum *datum, dnn_object *objects, int room, int *count) {
    if (!datum->annotated.data)
        return dnn_fail("it is a plain Datum, without boxes; SSD's convert_annoset writes those");
    *count = 0;
    field group;
    for (dnn_bytes rest = datum->annotated; rest.count > 0;) {
        if (!take_field(&rest, &group)) return dnn_fail("its boxes are damaged");
        if (group.id != GROUP) continue;
        int label = (int)find_field(group.bytes, GROUP_LABEL).number;
        for (field next; take_field(&group.bytes, &next);) {
            if (next.id != ANNOTATION) continue;
            if (*count < room) objects[*count] = read_object(next.bytes, label);
            ++*count;
        }
    }
    return DNN_OK;
}

dnn_image dnn_datum_shape(const dnn_datum *datum) {
    return (dnn_image){datum->channels, datum->height, datum->width,
                       .holds_floats = datum->data.count == 0};
}

// Floats come one to a field or packed, and both forms may be mixed.
static void unpack_floats(const dnn_datum *datum, float *out) {
    size_t plane = (size_t)datum->height * (size_t)datum->width, done = 0;
    dnn_bytes rest = datum->message;
    for (field next; take_field(&rest, &next);)
        for (size_t i = 0; next.id == FLOAT_DATA && i < next.bytes.count / sizeof *out; i++, done++)
            memcpy(&out[done % plane * datum->channels + done / plane],
                   next.bytes.data + i * sizeof *out, sizeof *out);
}

static void interleave(uint8_t *restrict out, const uint8_t *restrict in, size_t plane,
                       size_t channels, size_t width) {
    for (size_t x = 0; x < width; x++)
        for (size_t c = 0; c < channels; c++) *out++ = in[c * plane + x];
}

static void unpack_bytes(const dnn_datum *datum, dnn_box box, uint8_t *out) {
    size_t plane = (size_t)datum->height * (size_t)datum->width, width = box.right - box.left;
    for (size_t y = box.top; y < (size_t)box.bottom; y++, out += width * datum->channels) {
        const uint8_t *in = datum->data.data + y * datum->width + box.left;
        if (datum->channels == 3) interleave(out, in, plane, 3, width); // unrolled by the compiler
        else interleave(out, in, plane, datum->channels, width);
    }
}

dnn_status dnn_datum_unpack(const dnn_datum *datum, dnn_region *region, dnn_image *image) {
    *image = dnn_datum_shape(datum);
    dnn_box box = image->holds_floats ? dnn_whole_region(image).box : region->box;
    *region = (dnn_region){box, 1};
    image->height = box.bottom - box.top;
    image->width = box.right - box.left;
    DNN_TRY(dnn_image_allocate(image));
    if (image->holds_floats) unpack_floats(datum, (float *)image->pixels);
    else unpack_bytes(datum, box, image->pixels);
    return DNN_OK;
}

static void put_varint(uint64_t number, FILE *file) {
    for (; number >= 0x80; number >>= 7) fputc((int)(number & 0x7f) | 0x80, file);
    fputc((int)number, file);
}

// For a delimited field, the number is its length.
static void put_field(int id, int type, int64_t number, FILE *file) {
    put_varint(id << 3 | type, file);
    put_varint((uint64_t)number, file);
}

void dnn_datum_write_raw(const dnn_image *image, bool swaps, int label, FILE *file) {
    size_t bytes = dnn_image_bytes(image);
    put_field(CHANNELS, VARINT, image->channels, file);
    put_field(HEIGHT, VARINT, image->height, file);
    put_field(WIDTH, VARINT, image->width, file);
    put_field(DATA, DELIMITED, (int64_t)bytes, file);
    for (int c = 0; c < image->channels; c++)
        for (size_t i = swaps && image->channels == 3 ? 2 - c : c; i < bytes; i += image->channels)
            putc_unlocked(image->pixels[i], file);
    put_field(LABEL, VARINT, label, file);
}

void dnn_datum_write_encoded(dnn_bytes encoded, int label, FILE *file) {
    put_field(DATA, DELIMITED, (int64_t)encoded.count, file);
    fwrite(encoded.data, 1, encoded.count, file);
    put_field(LABEL, VARINT, label, file);
    put_field(ENCODED, VARINT, true, file);
}
