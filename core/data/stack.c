#include "data/stack.h"

#include <stdatomic.h>
#include <stdio.h>

#include "base/threads.h"
#include "data/image.h"

static dnn_status fit(dnn_image *image, const dnn_image *slot, const char *sized_like) {
    if (!sized_like) return dnn_image_resize(image, slot->height, slot->width);
    if (image->height == slot->height && image->width == slot->width) return DNN_OK;
    return dnn_fail("it is %dx%d, but %s is %dx%d; pass { size = ... } to resize them all",
                    image->width, image->height, sized_like, slot->width, slot->height);
}

static dnn_status fill(const dnn_tensor *stack, int64_t index, const char *path,
                       const char *sized_like) {
    dnn_image image, slot = {(int)stack->shape[1], (int)stack->shape[2], (int)stack->shape[3],
                             (uint8_t *)dnn_tensor_data(stack) + index * stack->stride[0]};
    DNN_TRY(dnn_image_read(path, DNN_IMAGE_PIXELS, &image));
    dnn_status status = fit(&image, &slot, sized_like);
    if (status == DNN_OK) dnn_image_convert(&slot, &image);
    else dnn_set_message("%s: %s", path, dnn_message());
    dnn_image_free(&image);
    return status;
}

dnn_status dnn_stack_images(const dnn_tensor *stack, const char *const *paths,
                            const char *sized_like) {
    int64_t count = stack->shape[0];
    _Atomic int64_t faulty = count;
    dnn_status result = DNN_OK;
    char message[4096]; // a worker's own message is not this thread's
#pragma omp parallel for schedule(dynamic) num_threads(dnn_thread_count()) if (count > 1)
    for (int64_t i = 0; i < count; i++) {
        dnn_status status =
            i < atomic_load(&faulty) ? fill(stack, i, paths[i], sized_like) : DNN_OK;
        if (status == DNN_OK) continue;
#pragma omp critical(dnn_stack_fault)
        if (i < atomic_load(&faulty)) {
            atomic_store(&faulty, i);
            result = status;
            snprintf(message, sizeof message, "%s", dnn_message());
        }
    }
    if (result != DNN_OK) dnn_set_message("%s", message);
    return result;
}
