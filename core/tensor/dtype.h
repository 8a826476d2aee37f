// Element types, and the conversions between them on the host.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// DNN_BIT packs eight truth values into a byte. Only sweeps on a GPU read and write it.
typedef enum { DNN_F64, DNN_F32, DNN_F16, DNN_BF16, DNN_I32, DNN_U8, DNN_BIT } dnn_dtype;

extern const char *const dnn_dtype_names[]; // ends with NULL

// The bytes that `count` elements take.
int64_t dnn_dtype_bytes(dnn_dtype dtype, int64_t count);

double dnn_read_number(dnn_dtype dtype, const void *data, int64_t index);
void dnn_write_number(dnn_dtype dtype, void *data, int64_t index, double value);

static inline float dnn_float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t dnn_bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float dnn_from_bf16(uint16_t half) { return dnn_float_of_bits((uint32_t)half << 16); }

// Both 16-bit formats round to the nearest value, and ties to the even one.
static inline uint16_t dnn_to_bf16(float value) {
    uint32_t bits = dnn_bits_of_float(value);
    return isnan(value) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float dnn_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, body = (uint32_t)(half & 0x7fff) << 13;
    if (body >= 0x7c00u << 13) return dnn_float_of_bits(sign | body | 0x7f800000);
    return dnn_float_of_bits(sign | body) * 0x1p112f; // moves the exponent's bias from 15 to 127
}

static inline uint16_t dnn_to_f16(float value) {
    uint32_t sign = dnn_bits_of_float(value) >> 16 & 0x8000;
    float size = fabsf(value);
    if (isnan(value)) return 0x7fff;
    if (size >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    if (size < 0x1p-14f) return (uint16_t)(sign | (uint32_t)rintf(size * 0x1p24f));
    uint32_t bits = dnn_bits_of_float(size) - (112u << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

// Integers saturate and truncate, and NaN becomes 0, as on a GPU.
static inline int32_t dnn_to_i32(double value) {
    if (isnan(value)) return 0;
    return value <= INT32_MIN ? INT32_MIN : value >= INT32_MAX ? INT32_MAX : (int32_t)value;
}

static inline uint8_t dnn_to_u8(double value) {
    return value >= 255 ? 255 : value > 0 ? (uint8_t)value : 0;
}
