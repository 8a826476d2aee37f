// The update primitive: one optimizer step for all parameters. It unscales, checks and clips the
// gradients, then changes the f32 masters and their moments in place and rewrites the 16-bit
// copies. If any gradient is not finite, only the control block changes.
#pragma once

#include <math.h>

#include "optim/rule.h"
#include "tensor/op.h"

// The operands: a dnn_control and three f32 scalars, then a slot for each parameter.
enum { DNN_CONTROL, DNN_RATE, DNN_MOMENTUM, DNN_DECAY, DNN_FIRST_SLOT };

// A slot. The second moment and the copy may have no storage.
enum { DNN_WEIGHT, DNN_GRADIENT, DNN_FIRST_MOMENT, DNN_SECOND_MOMENT, DNN_COPY, DNN_SLOT_SIZE };

typedef struct dnn_update {
    dnn_rule rule;
    int slots;
    struct {
        float rate, decay;
        int delay;
    } multipliers[];
} dnn_update;

static inline const dnn_tensor *dnn_update_slot(const dnn_op *op, int slot) {
    return &op->operands[DNN_FIRST_SLOT + slot * DNN_SLOT_SIZE];
}
