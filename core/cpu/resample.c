// Cuts, scales and turns images; see tensor/resample.h.
#include "cpu/cpu.h"

#include "tensor/resample.h"

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    const dnn_tensor *from = &op->operands[0], *to = &op->operands[2];
    const dnn_view *views = dnn_tensor_data(&op->operands[1]);
    const void *source = dnn_tensor_data(from);
    int channels = (int)to->shape[1], height = (int)to->shape[2], width = (int)to->shape[3];
    float fill = (float)op->resample.fill;
#pragma omp parallel for
    for (int64_t line = 0; line < to->shape[0] * height; line++) {
        dnn_view view = views[line / height];
        if (op->resample.is_shared) dnn_view_whole(&view, (int)from->shape[3], channels);
        float *out = (float *)dnn_tensor_data(to) + line * width * channels;
        int y = (int)(line % height);
        for (int x = 0; x < width; x++, out += channels)
            dnn_resample_pixel(out, source, from->dtype == DNN_F32, channels, &view, x, y, fill);
    }
    return DNN_OK;
}

const dnn_primitive dnn_cpu_resample = {.run = run};
