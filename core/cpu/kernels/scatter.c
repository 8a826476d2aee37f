// Adds slices to the places that their indices name: the gradient of a gather.
#include "cpu/kernels/real.h"

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_tensor *from = &step->op.operands[0], *to = &step->op.operands[2];
    const int32_t *indices = dnn_tensor_data(&step->op.operands[1]);
    int64_t sources = from->shape[1], places = to->shape[1], inner = to->shape[2];
#pragma omp parallel for
    for (int64_t outer = 0; outer < to->shape[0]; outer++) {
        const real *in = (real *)dnn_tensor_data(from) + outer * sources * inner;
        real *out = (real *)dnn_tensor_data(to) + outer * places * inner;
        memset(out, 0, (size_t)(places * inner) * sizeof(real));
        for (int64_t i = 0; i < sources; i++) {
            int64_t place = dnn_clamp(indices[i], 1, places) - 1;
            for (int64_t j = 0; j < inner; j++) out[place * inner + j] += in[i * inner + j];
        }
    }
    return DNN_OK;
}

const dnn_primitive TYPED(dnn_cpu_scatter) = {.run = run};
