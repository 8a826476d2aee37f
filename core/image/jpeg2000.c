// JPEG 2000 through OpenJPEG, as a .jp2 file or as a bare code stream.
#include <openjpeg.h>
#include <string.h>

#include "base/numbers.h"
#include "image/codecs.h"

typedef struct {
    const uint8_t *data;
    int64_t bytes, at;
} cursor;

static OPJ_SIZE_T read_bytes(void *into, OPJ_SIZE_T wanted, void *context) {
    cursor *input = context;
    int64_t count = dnn_min((int64_t)wanted, input->bytes - input->at);
    if (count <= 0) return (OPJ_SIZE_T)-1;
    memcpy(into, input->data + input->at, count);
    input->at += count;
    return count;
}

static OPJ_BOOL seek(OPJ_OFF_T place, void *context) {
    cursor *input = context;
    if (place < 0 || place > input->bytes) return false;
    input->at = place;
    return true;
}

static OPJ_OFF_T skip(OPJ_OFF_T count, void *context) {
    return seek(((cursor *)context)->at + count, context) ? count : -1;
}

// Samples of fewer than 8 bits are scaled so that the largest is white. Deeper ones stay as they
// are.
static dnn_status copy_samples(const opj_image_t *stored, dnn_image *image) {
    size_t planes = stored->numcomps, count = (size_t)image->height * (size_t)image->width;
    DNN_TRY(dnn_samples_allocate(image));
    for (size_t c = 0; c < planes; c++) {
        const opj_image_comp_t *plane = &stored->comps[c];
        int64_t most = (1 << plane->prec) - 1, offset = plane->sgnd ? (most + 1) / 2 : 0;
        if (!plane->data) return dnn_fail("bad JPEG 2000: the file is cut off");
        for (size_t i = 0; i < count; i++) {
            int64_t sample = dnn_clamp(plane->data[i] + offset, 0, most);
            if (image->is_deep) ((uint16_t *)image->pixels)[i * planes + c] = (uint16_t)sample;
            else image->pixels[i * planes + c] = (uint8_t)(sample * UINT8_MAX / most);
        }
    }
    return DNN_OK;
}

static dnn_status read_layout(const opj_image_t *stored, dnn_image *image) {
    const opj_image_comp_t *first = stored->comps;
    bool is_plain = stored->numcomps <= 4 && first->prec >= 1 && first->prec <= 16 &&
                    stored->color_space <= OPJ_CLRSPC_GRAY;
    for (const opj_image_comp_t *plane = first; plane < first + stored->numcomps; plane++)
        is_plain &= plane->w == first->w && plane->h == first->h && plane->prec == first->prec;
    if (!is_plain)
        return dnn_fail(
            "this JPEG 2000 is not plain grey or RGB of up to 16 bits; convert it to PNG");
    image->has_alpha = stored->numcomps % 2 == 0;
    image->channels = (int)stored->numcomps - image->has_alpha;
    image->height = (int)first->h;
    image->width = (int)first->w;
    image->is_deep = first->prec > 8;
    return dnn_image_check_size(image);
}

static dnn_status read_image(opj_codec_t *codec, opj_stream_t *stream, opj_image_t **stored,
                             bool has_pixels, dnn_image *image) {
    opj_dparameters_t settings;
    opj_set_default_decoder_parameters(&settings);
    if (!opj_setup_decoder(codec, &settings) || !opj_read_header(stream, codec, stored))
        return dnn_fail("bad JPEG 2000: its header is damaged");
    DNN_TRY(read_layout(*stored, image));
    if (!has_pixels) return DNN_OK;
    OPJ_UINT32 planes = (*stored)->numcomps;
    if (!opj_decode(codec, stream, *stored) || !opj_end_decompress(codec, stream))
        return dnn_fail("bad JPEG 2000: the file is damaged or cut off");
    if ((*stored)->numcomps != planes)
        return dnn_fail("a JPEG 2000 with a palette is not supported");
    DNN_TRY(read_layout(*stored, image));
    return copy_samples(*stored, image);
}

dnn_status dnn_jpeg2000_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                               dnn_region *region, dnn_image *image) {
    cursor input = {data, (int64_t)bytes, 0};
    opj_codec_t *codec = opj_create_decompress(data[0] == 0xff ? OPJ_CODEC_J2K : OPJ_CODEC_JP2);
    opj_stream_t *stream = opj_stream_default_create(true);
    opj_image_t *stored = NULL;
    dnn_status status = codec && stream ? DNN_OK : dnn_no_host_memory();
    if (status == DNN_OK) {
        opj_stream_set_user_data(stream, &input, NULL);
        opj_stream_set_user_data_length(stream, bytes);
        opj_stream_set_read_function(stream, read_bytes);
        opj_stream_set_seek_function(stream, seek);
        opj_stream_set_skip_function(stream, skip);
        status = read_image(codec, stream, &stored, region != NULL, image);
    }
    opj_image_destroy(stored);
    opj_stream_destroy(stream);
    opj_destroy_codec(codec);
    DNN_TRY(status);
    return dnn_samples_to_pixels(image, rules);
}
