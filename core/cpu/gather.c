// Copies the slices that the indices name, whatever their dtype.
#include "base/numbers.h"
#include "cpu/cpu.h"

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_tensor *from = &step->op.operands[0], *to = &step->op.operands[2];
    const int32_t *indices = dnn_tensor_data(&step->op.operands[1]);
    const char *in = dnn_tensor_data(from);
    char *out = dnn_tensor_data(to);
    int64_t places = from->shape[1], picks = to->shape[1];
    int64_t bytes = dnn_dtype_bytes(to->dtype, to->shape[2]);
#pragma omp parallel for
    for (int64_t i = 0; i < to->shape[0] * picks; i++) {
        int64_t place = dnn_clamp(indices[i % picks], 1, places) - 1;
        memcpy(out + i * bytes, in + (i / picks * places + place) * bytes, (size_t)bytes);
    }
    return DNN_OK;
}

const dnn_primitive dnn_cpu_gather = {.run = run};
