// Writes a sweep's instructions as the macros that complete a kernel. Each kernel gives its own
// meaning to the statements in them, such as LOAD, VALUE and STORE. What is FIXED is the same in
// every row.
#include "cuda/sweep.h"

// Enough bytes in flight for each thread to hide the memory's latency, without spilling.
enum { BYTES_IN_FLIGHT = 200, MOST_UNROLL = 8, MOST_UNROLLED_INSTRUCTIONS = 128 };

static bool is_aligned(const dnn_tensor *tensor, const struct dnn_strides *stride,
                       const gpu_sweep_shape *shape) {
    int64_t strides = stride->row;
    for (int i = 0; i < shape->walk.outer_rank; i++) strides |= stride->outer[i];
    int64_t bytes = dnn_min(dnn_dtype_bytes(tensor->dtype, shape->width), 16);
    return strides % shape->width == 0 && tensor->offset % bytes == 0;
}

static const char *access(const dnn_op *op, const gpu_sweep_shape *shape, int operand) {
    const dnn_tensor *tensor = &op->operands[operand];
    const struct dnn_strides *stride = &shape->walk.stride[operand];
    if (tensor->dtype == DNN_BIT && shape->width != 8) return "STRIDED";
    if (stride->lane == 0) return "BROADCAST";
    if (shape->width == 1 && !shape->chunks) return "STRIDED";
    return stride->lane == 1 && is_aligned(tensor, stride, shape) ? "DENSE" : "STRIDED";
}

static void write_value(const dnn_instruction *instruction, int index, int constant,
                        dnn_text *out) {
    const int *argument = instruction->argument;
    if (dnn_is_lane_fold(instruction->opcode)) {
        dnn_text_add(out, " LANE_FOLD(%d, %d, %d)", index, argument[0],
                     instruction->opcode == DNN_LANE_MAX);
        return;
    }
    dnn_text_add(out, " VALUE(%d, ", index);
    switch (instruction->opcode) {
    case DNN_CONSTANT: dnn_text_add(out, "CONSTANT(%d)", constant); break;
    case DNN_LOAD: dnn_text_add(out, "LOAD(%d)", argument[0]); break;
    case DNN_INDEX: dnn_text_add(out, "INDEX(%d)", argument[0]); break;
    case DNN_RANDOM:
        dnn_text_add(out, "dnn_uniform(o%d.key(), INDEX(%d))", argument[1], argument[0]);
        break;
    default:
        dnn_text_add(out, "do_%s<real>(", dnn_opcode_names[instruction->opcode]);
        for (int k = 0; k < dnn_opcode_arity(instruction->opcode); k++)
            dnn_text_add(out, "%st%d[i]", k > 0 ? ", " : "", argument[k]);
        dnn_text_add(out, ")");
    }
    dnn_text_add(out, ")");
}

// These two write the instructions that are, or are not, the same in every row.
static void write_loads(const dnn_sweep *sweep, const bool *invariant, bool wanted, dnn_text *out) {
    for (int i = 0; i < sweep->instruction_count; i++)
        if (invariant[i] == wanted && sweep->instructions[i].opcode == DNN_LOAD)
            dnn_text_add(out, " X(%d)", sweep->instructions[i].argument[0]);
}

static void write_values(const dnn_sweep *sweep, const bool *invariant, bool wanted,
                         dnn_text *out) {
    for (int i = 0, constants = 0; i < sweep->instruction_count; i++) {
        if (invariant[i] == wanted) write_value(&sweep->instructions[i], i, constants, out);
        constants += sweep->instructions[i].opcode == DNN_CONSTANT;
    }
}

static int choose_unroll(const dnn_op *op, const gpu_sweep_shape *shape, const bool *invariant) {
    int64_t bytes = 1, instructions = 1;
    for (int i = 0; i < op->sweep->instruction_count; i++) {
        const dnn_instruction *instruction = &op->sweep->instructions[i];
        if (invariant[i]) continue;
        // Random numbers are bound by arithmetic, and each copy of theirs is slow to compile.
        instructions += instruction->opcode == DNN_RANDOM ? MOST_UNROLLED_INSTRUCTIONS : 1;
        if (instruction->opcode == DNN_LOAD)
            bytes += dnn_dtype_bytes(op->operands[instruction->argument[0]].dtype, shape->width);
    }
    int64_t fits = dnn_min(BYTES_IN_FLIGHT / bytes, MOST_UNROLLED_INSTRUCTIONS / instructions);
    return shape->loops ? (int)dnn_clamp(fits, 1, MOST_UNROLL) : 1;
}

static bool sums_squares(const dnn_sweep *sweep) {
    for (int i = 0; i < sweep->fold_count; i++) {
        const dnn_instruction *term = &sweep->instructions[sweep->folds[i].instruction];
        if (term->opcode == DNN_FUNCTION_mul && term->argument[0] == term->argument[1]) return true;
    }
    return false;
}

static void write_sizes(const dnn_op *op, const gpu_sweep_shape *shape, const bool *invariant,
                        dnn_text *out) {
    const dnn_sweep *sweep = op->sweep;
    int constants = 0;
    for (int i = 0; i < sweep->instruction_count; i++)
        constants += sweep->instructions[i].opcode == DNN_CONSTANT;
    dnn_text_add(out, "typedef %s real;\n", sweep->wide ? "double" : "float");
    dnn_text_add(out, "constexpr int THREADS = %d, V = %d, UNROLL = %d, OUTER = %d;\n", GPU_BLOCK,
                 shape->width, choose_unroll(op, shape, invariant), gpu_sweep_outer(&shape->walk));
    dnn_text_add(out, "constexpr int OPERANDS = %d, CONSTANTS = %d, FOLDS_LANES = %d;\n", op->count,
                 constants + 1, shape->walk.folds_lanes);
    dnn_text_add(out, "constexpr bool SUMS_SQUARES = %d;\n", sums_squares(sweep));
    if (shape->chunks)
        dnn_text_add(out, "constexpr int ACROSS = %d, CHUNKS = %d, IS_RAGGED = %d;\n",
                     shape->across, shape->chunks,
                     (int64_t)shape->across * shape->chunks * shape->width != shape->walk.lanes);
}

void gpu_sweep_statements(const dnn_op *op, const gpu_sweep_shape *shape, dnn_text *out) {
    const dnn_sweep *sweep = op->sweep;
    bool invariant[DNN_MAX_INSTRUCTIONS];
    dnn_walk_invariants(sweep, &shape->walk, invariant);
    dnn_text_add(out, "#define FOLDS %d\n#define EACH_OPERAND(X)", sweep->fold_count);
    for (int i = 0; i < op->count; i++)
        dnn_text_add(out, " X(%d, %s, %s)", i, dnn_dtype_names[op->operands[i].dtype],
                     access(op, shape, i));

    for (int is_fixed = 0; is_fixed <= 1; is_fixed++) {
        const char *when = is_fixed ? "FIXED" : "ROW";
        dnn_text_add(out, "\n#define %s_LOADS(X)", when);
        write_loads(sweep, invariant, is_fixed, out);
        dnn_text_add(out, "\n#define %s_VALUES", when);
        write_values(sweep, invariant, is_fixed, out);
    }

    dnn_text_add(out, "\n#define ROW_RESULTS");
    for (int i = 0; i < sweep->store_count; i++)
        dnn_text_add(out, " STORE(%d, %d)", sweep->stores[i].operand, sweep->stores[i].instruction);
    for (int i = 0; i < sweep->fold_count; i++)
        dnn_text_add(out, " FOLD(%d, %d, %d)", i, sweep->folds[i].instruction,
                     sweep->folds[i].is_max);

    dnn_text_add(out, "\n#define EACH_FOLD(X)");
    for (int i = 0; i < sweep->fold_count; i++) {
        const dnn_result *fold = &sweep->folds[i];
        dnn_text_add(out, " X(%d, %d, %s, %d)", i, fold->operand,
                     dnn_dtype_names[op->operands[fold->operand].dtype], fold->is_max);
    }
    dnn_text_add(out, "\n");
}

void gpu_sweep_source(const dnn_op *op, const gpu_sweep_shape *shape, dnn_text *out) {
    bool invariant[DNN_MAX_INSTRUCTIONS];
    dnn_walk_invariants(op->sweep, &shape->walk, invariant);
    write_sizes(op, shape, invariant, out);
    gpu_sweep_statements(op, shape, out);
}
