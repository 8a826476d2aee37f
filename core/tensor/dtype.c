#include "tensor/dtype.h"

const char *const dnn_dtype_names[] = {"f64", "f32", "f16", "bf16", "i32", "u8", "bit", NULL};

int64_t dnn_dtype_bytes(dnn_dtype dtype, int64_t count) {
    static const int sizes[] = {8, 4, 2, 2, 4, 1};
    return dtype == DNN_BIT ? (count + 7) / 8 : count * sizes[dtype];
}

double dnn_read_number(dnn_dtype dtype, const void *data, int64_t index) {
    switch (dtype) {
    case DNN_F64: return ((const double *)data)[index];
    case DNN_F32: return ((const float *)data)[index];
    case DNN_F16: return dnn_from_f16(((const uint16_t *)data)[index]);
    case DNN_BF16: return dnn_from_bf16(((const uint16_t *)data)[index]);
    case DNN_I32: return ((const int32_t *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

void dnn_write_number(dnn_dtype dtype, void *data, int64_t index, double value) {
    switch (dtype) {
    case DNN_F64: ((double *)data)[index] = value; break;
    case DNN_F32: ((float *)data)[index] = (float)value; break;
    case DNN_F16: ((uint16_t *)data)[index] = dnn_to_f16((float)value); break;
    case DNN_BF16: ((uint16_t *)data)[index] = dnn_to_bf16((float)value); break;
    case DNN_I32: ((int32_t *)data)[index] = dnn_to_i32(value); break;
    default: ((uint8_t *)data)[index] = dnn_to_u8(value);
    }
}
