// PBM, PGM and PPM: a few numbers as text, and then the samples, as text (P1 to P3) or as bits and
// bytes (P4 to P6). Netpbm's own library would end the process at a fault.
#include <ctype.h>

#include "image/codecs.h"

typedef struct {
    const uint8_t *next, *end;
} cursor;

// Gives -1 if there is no number. A PBM's digits need no blanks between them.
static int read_number(cursor *input, int most_digits) {
    for (bool is_comment = false; input->next < input->end; input->next++) {
        if (*input->next == '#' || *input->next == '\n') is_comment = *input->next == '#';
        if (!is_comment && !isspace(*input->next)) break;
    }
    int number = -1;
    for (int i = 0; i < most_digits && input->next < input->end && isdigit(*input->next); i++)
        number = (number < 0 ? 0 : 10 * number) + (*input->next++ - '0');
    return number;
}

enum { MOST_DIGITS = 9 };

static int read_sample(cursor *input, int kind, int most, size_t column, bool ends_row) {
    if (kind <= 3) return read_number(input, kind == 1 ? 1 : MOST_DIGITS);
    if (input->end - input->next < (most > UINT8_MAX ? 2 : 1)) return -1;
    int sample = *input->next;
    if (kind != 4 || column % 8 == 7 || ends_row) input->next++;
    if (kind == 4) return sample >> (7 - column % 8) & 1;
    return most > UINT8_MAX ? sample << 8 | *input->next++ : sample;
}

// Bytes are scaled so that `most` is white. Deep samples stay as they are, like a PNG's.
static dnn_status read_samples(cursor *input, int kind, int most, dnn_image *image) {
    size_t row = (size_t)image->width * (size_t)image->channels;
    DNN_TRY(dnn_samples_allocate(image));
    for (size_t i = 0; i < row * image->height; i++) {
        int sample = read_sample(input, kind, most, i % row, i % row == row - 1);
        if (sample < 0) return dnn_fail("bad PNM: the file is cut off");
        if (sample > most) return dnn_fail("bad PNM: a sample is above the maximum of %d", most);
        if (kind % 3 == 1) sample = !sample; // in a PBM, 1 is black
        if (image->is_deep) ((uint16_t *)image->pixels)[i] = (uint16_t)sample;
        else image->pixels[i] = (uint8_t)((sample * UINT8_MAX + most / 2) / most);
    }
    return DNN_OK;
}

dnn_status dnn_pnm_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                          dnn_region *region, dnn_image *image) {
    cursor input = {data + 2, data + bytes};
    int kind = data[1] - '0';
    image->channels = kind % 3 == 0 ? 3 : 1;
    image->width = read_number(&input, MOST_DIGITS);
    image->height = read_number(&input, MOST_DIGITS);
    int most = kind % 3 == 1 ? 1 : read_number(&input, MOST_DIGITS);
    if (image->width < 0 || image->height < 0 || most < 1 || most > UINT16_MAX)
        return dnn_fail("bad PNM: its header is damaged");
    image->is_deep = most > UINT8_MAX;
    DNN_TRY(dnn_image_check_size(image));
    if (input.next == input.end || (size_t)image->height * (size_t)image->width / 8 > bytes)
        return dnn_fail("bad PNM: the file is cut off");
    input.next++; // one blank ends the header
    if (rules->keeps_levels && kind >= 5 && !image->is_deep) most = UINT8_MAX;
    if (region) DNN_TRY(read_samples(&input, kind, most, image));
    return dnn_samples_to_pixels(image, rules);
}
