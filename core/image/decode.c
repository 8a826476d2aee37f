// Chooses a decoder by a file's first bytes, since names lie.
#include <string.h>

#include "base/numbers.h"
#include "image/codecs.h"

typedef struct {
    const char *name;
    size_t offset;
    const char *signature;
    dnn_decoder *decode;
} format;

static dnn_status refuse_dicom(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                               dnn_region *region, dnn_image *image) {
    return dnn_fail(
        "it is a DICOM file; convert it to a 16-bit PNG, as DCMTK's `dcmj2pnm +on2` does");
}

// Those without a decoder are known so that an error can name them. DICOM comes first, since its
// first bytes may be a TIFF's.
static const format FORMATS[] = {
    {"DICOM", 128, "DICM", refuse_dicom},
    {"JPEG", 0, "\xff\xd8\xff", dnn_jpeg_decode},
    {"PNG", 0, "\x89PNG", dnn_png_decode},
    {"GIF", 0, "GIF8", dnn_stb_decode},
    {"BMP", 0, "BM", dnn_bmp_decode},
    {"TIFF", 0, "II", dnn_tiff_decode},
    {"TIFF", 0, "MM", dnn_tiff_decode},
    {"WebP", 8, "WEBP", dnn_webp_decode},
    {"PBM", 0, "P1", dnn_pnm_decode},
    {"PGM", 0, "P2", dnn_pnm_decode},
    {"PPM", 0, "P3", dnn_pnm_decode},
    {"PBM", 0, "P4", dnn_pnm_decode},
    {"PGM", 0, "P5", dnn_pnm_decode},
    {"PPM", 0, "P6", dnn_pnm_decode},
    {"PAM", 0, "P7", dnn_pnm_decode},
    {"HEIC or AVIF", 4, "ftyp", NULL},
    {"JPEG 2000", 4, "jP  ", dnn_jpeg2000_decode},
    {"JPEG 2000", 0, "\xff\x4f\xff\x51", dnn_jpeg2000_decode},
    {"Sun raster", 0, "\x59\xa6\x6a\x95", dnn_sun_decode},
    {"PFM", 0, "PF", dnn_pfm_decode},
    {"PFM", 0, "Pf", dnn_pfm_decode},
    {"Radiance HDR", 0, "#?R", dnn_hdr_decode},
    {"high-range OpenEXR", 0, "\x76\x2f\x31\x01", NULL},
    {"JPEG XL", 4, "JXL ", NULL},
    {"JPEG XL", 0, "\xff\x0a", NULL},
};

static const format *format_of(const uint8_t *data, size_t bytes) {
    for (const format *f = FORMATS; f < FORMATS + DNN_COUNT(FORMATS); f++) {
        size_t length = strlen(f->signature);
        if (bytes >= f->offset + length && memcmp(data + f->offset, f->signature, length) == 0)
            return f;
    }
    return NULL;
}

dnn_status dnn_image_decode(const uint8_t *data, size_t bytes, const dnn_image_rules *rules,
                            dnn_region *region, dnn_image *image) {
    *image = (dnn_image){0};
    const format *found = format_of(data, bytes);
    if (!found)
        return dnn_fail(bytes ? "it is not a PNG, JPEG, TIFF, WebP, BMP, GIF or PNM file"
                              : "the file is empty");
    if (!found->decode) return dnn_fail("it is a %s file; convert it to PNG or JPEG", found->name);
    dnn_status status = found->decode(data, bytes, rules, region, image);
    if (status != DNN_OK) dnn_image_free(image);
    else if (region && found->decode != dnn_jpeg_decode) *region = dnn_whole_region(image);
    return status;
}
