// The sweep: one pass that does everything pointwise or reducing.
//
// Its operands all have the same shape, with dimensions in memory order and a stride of 0 where
// they are broadcast. For each element it evaluates a list of instructions, then stores some of
// their values and folds others into sums or maxima. A folded result is broadcast along the
// dimensions that it is reduced over, and these are the same for all folded results.
//
// A short fold over the innermost dimension alone can instead be an instruction, whose value later
// instructions use. That makes one pass of a layer norm or a softmax. Its value must be stored, to
// an operand that is broadcast along that dimension, and no folded result may be.
#pragma once

#include "tensor/op.h"
#include "tensor/scalar.h"

enum { DNN_MAX_OPERANDS = 32, DNN_MAX_INSTRUCTIONS = 192, DNN_MAX_FOLDS = 4 };
enum { DNN_MAX_FOLDED_LANES = 4096 };

typedef enum {
    DNN_CONSTANT,
    DNN_LOAD,     // the element of operand argument[0]
    DNN_INDEX,    // the offset that the strides of operand argument[0] give; it has no memory
    DNN_RANDOM,   // dnn_uniform of the 64-bit key in operand argument[1], and such an index
    DNN_LANE_SUM, // of an earlier instruction's values, over the innermost dimension
    DNN_LANE_MAX,
#define X(name, arity, expression) DNN_FUNCTION_##name,
    DNN_FUNCTIONS(X) // of the values of earlier instructions
#undef X
} dnn_opcode;

extern const char *const dnn_opcode_names[]; // ends with NULL
int dnn_opcode_arity(dnn_opcode opcode);

// Whether its arguments are instructions, rather than operands.
static inline bool dnn_is_function(dnn_opcode opcode) { return opcode > DNN_RANDOM; }

static inline bool dnn_is_lane_fold(dnn_opcode opcode) {
    return opcode == DNN_LANE_SUM || opcode == DNN_LANE_MAX;
}

typedef struct {
    dnn_opcode opcode;
    int argument[3];
    double constant;
} dnn_instruction;

typedef struct {
    int operand, instruction;
    bool is_max; // of a fold: a maximum, not a sum
} dnn_result;

typedef struct dnn_sweep {
    bool wide; // arithmetic in f64, not f32
    int instruction_count, store_count, fold_count;
    dnn_instruction instructions[DNN_MAX_INSTRUCTIONS];
    dnn_result stores[DNN_MAX_OPERANDS], folds[DNN_MAX_FOLDS];
} dnn_sweep;

bool dnn_has_lane_folds(const dnn_sweep *sweep);

// A sweep's shape as backends walk it: groups of rows of lanes, such as [N, HW, C]. Lanes are the
// innermost dimension. Folds always run over the rows, and possibly over lanes and groups too.
typedef struct {
    int64_t rows, lanes;
    bool folds_lanes;
    int64_t kept_groups, folded_groups; // a group's number is kept * folded_groups + folded
    int outer_rank;
    int64_t outer_shape[DNN_MAX_RANK]; // the dimensions that make up the groups
    struct dnn_strides {
        int64_t row, lane, outer[DNN_MAX_RANK];
    } stride[DNN_MAX_OPERANDS];
} dnn_walk;

void dnn_walk_plan(const dnn_op *op, dnn_walk *walk);

// The element at which `group` starts in an operand.
int64_t dnn_walk_offset(const dnn_walk *walk, int operand, int64_t group);

// Marks the instructions whose value is the same in every row of a group.
void dnn_walk_invariants(const dnn_sweep *sweep, const dnn_walk *walk, bool *invariant);
