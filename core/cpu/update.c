// The optimizer's step. Parameters are cut into chunks of a fixed size, whose sums are joined in
// order, so the result does not depend on the number of threads.
#include "optim/update.h"

#include "base/numbers.h"
#include "cpu/cpu.h"

enum { CHUNK = 2048 };

typedef struct {
    double gradient, weight;
} squares;

static int64_t chunk_count(const dnn_tensor *slot) {
    return dnn_ceil_div(dnn_tensor_count(slot), CHUNK);
}

static int64_t chunk_length(const dnn_tensor *slot, int64_t chunk) {
    return dnn_min(CHUNK, dnn_tensor_count(slot) - chunk * CHUNK);
}

static float *chunk_of(const dnn_tensor *tensor, int64_t chunk) {
    return (float *)dnn_tensor_data(tensor) + chunk * CHUNK;
}

static const float *gradient_chunk(const dnn_tensor *slot, int64_t chunk, float *widened) {
    const dnn_tensor *gradient = &slot[DNN_GRADIENT];
    if (gradient->dtype == DNN_F32) return chunk_of(gradient, chunk);
    const void *data = dnn_tensor_data(gradient);
    for (int64_t i = 0, length = chunk_length(slot, chunk); i < length; i++)
        widened[i] = (float)dnn_read_number(gradient->dtype, data, chunk * CHUNK + i);
    return widened;
}

DNN_VECTORISED static double sum_squares(const float *values, int64_t length) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < length; i++) sum += (double)values[i] * values[i];
    return sum;
}

static squares measure(const dnn_rule *rule, const dnn_tensor *slot, squares *partials) {
    int64_t chunks = chunk_count(slot);
#pragma omp parallel for if (chunks > 8)
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        float widened[CHUNK];
        int64_t length = chunk_length(slot, chunk);
        partials[chunk].gradient = sum_squares(gradient_chunk(slot, chunk, widened), length);
        partials[chunk].weight = rule->trust_kind == DNN_TRUST_NONE
                                     ? 0
                                     : sum_squares(chunk_of(&slot[DNN_WEIGHT], chunk), length);
    }
    squares total = {0};
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        total.gradient += partials[chunk].gradient;
        total.weight += partials[chunk].weight;
    }
    return total;
}

__attribute__((flatten)) DNN_VECTORISED static void
update_chunk(dnn_rule rule, dnn_pace pace, const dnn_tensor *slot, int64_t chunk) {
    float widened[CHUNK];
    int64_t length = chunk_length(slot, chunk);
    const float *gradient = gradient_chunk(slot, chunk, widened);
    const dnn_tensor *copy = &slot[DNN_COPY], *moment = &slot[DNN_SECOND_MOMENT];
    float *restrict weight = chunk_of(&slot[DNN_WEIGHT], chunk);
    float *restrict first = chunk_of(&slot[DNN_FIRST_MOMENT], chunk);
    // A rule that has no second moment never touches it.
    float *restrict second = moment->storage ? chunk_of(moment, chunk) : first;
    for (int64_t i = 0; i < length; i++)
        weight[i] = dnn_rule_apply(&rule, &pace, weight[i], gradient[i], &first[i], &second[i]);
    for (int64_t i = 0; copy->storage && i < length; i++)
        dnn_write_number(copy->dtype, dnn_tensor_data(copy), chunk * CHUNK + i, weight[i]);
}

static float scalar(const dnn_op *op, int operand) { return *chunk_of(&op->operands[operand], 0); }

static void update_slot(const dnn_op *op, int index, const dnn_control *control, squares sums) {
    const dnn_update *update = op->update;
    const dnn_tensor *slot = dnn_update_slot(op, index);
    dnn_pace pace = {.rate = scalar(op, DNN_RATE) * update->multipliers[index].rate,
                     .delay = update->multipliers[index].delay,
                     .momentum = scalar(op, DNN_MOMENTUM),
                     .decay = scalar(op, DNN_DECAY) * update->multipliers[index].decay};
    pace = dnn_rule_pace(&update->rule, control, pace, (float)sums.gradient, (float)sums.weight);
    int64_t chunks = chunk_count(slot);
#pragma omp parallel for if (chunks > 8)
    for (int64_t chunk = 0; chunk < chunks; chunk++) update_chunk(update->rule, pace, slot, chunk);
}

static dnn_status run(dnn_device *device, const dnn_step *step, void *workspace) {
    const dnn_op *op = &step->op;
    const dnn_update *update = op->update;
    dnn_control *control = dnn_tensor_data(&op->operands[DNN_CONTROL]);
    squares *sums = workspace;
    double total = 0;
    for (int i = 0; i < update->slots; i++) {
        sums[i] = measure(&update->rule, dnn_update_slot(op, i), sums + update->slots);
        total += sums[i].gradient;
    }
    dnn_rule_decide(&update->rule, control, total);
    if (control->skipped_in_a_row > 0) return DNN_OK;
    for (int i = 0; i < update->slots; i++) update_slot(op, i, control, sums[i]);
    return DNN_OK;
}

static dnn_status prepare(dnn_device *device, dnn_step *step) {
    int64_t slots = step->op.update->slots, chunks = 0;
    for (int i = 0; i < slots; i++)
        chunks = dnn_max(chunks, chunk_count(dnn_update_slot(&step->op, i)));
    step->workspace = (size_t)(slots + chunks) * sizeof(squares);
    return DNN_OK;
}

const dnn_primitive dnn_cpu_update = {.prepare = prepare, .run = run};
