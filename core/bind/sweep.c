// Reads a sweep from Lua, where instructions and operands are numbered from 1.
#include "tensor/sweep.h"

#include "bind/bind.h"

// Takes the number on top of the stack as a position in a list of `count`.
static int pop_position(lua_State *L, int count) {
    lua_Integer position = lua_tointeger(L, -1);
    if (position < 1 || position > count) luaL_error(L, "a sweep refers to nothing");
    lua_pop(L, 1);
    return (int)position - 1;
}

// Pushes a list of the step and returns its length.
static int push_list(lua_State *L, int step, const char *name, int capacity) {
    if (lua_getfield(L, step, name) != LUA_TTABLE || lua_rawlen(L, -1) > (size_t)capacity)
        luaL_error(L, "a sweep needs a list of at most %d %s", capacity, name);
    return (int)lua_rawlen(L, -1);
}

// { opcode, arguments... } or { "constant", number }
static void read_instruction(lua_State *L, int operands, dnn_sweep *sweep, int position) {
    dnn_instruction *instruction = &sweep->instructions[position];
    lua_geti(L, -1, 1);
    instruction->opcode = luaL_checkoption(L, -1, NULL, dnn_opcode_names);
    lua_geti(L, -2, 2);
    instruction->constant = lua_tonumber(L, -1);
    lua_pop(L, 2);
    for (int i = 0; i < dnn_opcode_arity(instruction->opcode); i++) {
        lua_geti(L, -1, i + 2);
        int count = dnn_is_function(instruction->opcode) ? position : operands;
        instruction->argument[i] = pop_position(L, count);
    }
}

// A list of { operand, instruction, is_max }.
static int read_results(lua_State *L, int step, const char *name, int operands,
                        const dnn_sweep *sweep, dnn_result *results, int capacity) {
    int count = push_list(L, step, name, capacity);
    for (int i = 0; i < count; i++) {
        lua_geti(L, -1, i + 1);
        lua_getfield(L, -1, "operand");
        results[i].operand = pop_position(L, operands);
        lua_getfield(L, -1, "instruction");
        results[i].instruction = pop_position(L, sweep->instruction_count);
        results[i].is_max = bind_flag_field(L, -1, "is_max");
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    return count;
}

void bind_read_instructions(lua_State *L, int step, int operands, dnn_sweep *sweep) {
    sweep->wide = bind_flag_field(L, step, "wide");
    sweep->instruction_count = push_list(L, step, "instructions", DNN_MAX_INSTRUCTIONS);
    for (int i = 0; i < sweep->instruction_count; i++) {
        lua_geti(L, -1, i + 1);
        read_instruction(L, operands, sweep, i);
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    sweep->store_count =
        read_results(L, step, "stores", operands, sweep, sweep->stores, DNN_MAX_OPERANDS);
    sweep->fold_count =
        read_results(L, step, "folds", operands, sweep, sweep->folds, DNN_MAX_FOLDS);
}

void bind_read_sweep(lua_State *L, int step, dnn_op *op) {
    if (op->count > DNN_MAX_OPERANDS) luaL_error(L, "a sweep has too many operands");
    op->sweep = bind_allocate(L, 1, sizeof *op->sweep);
    bind_read_instructions(L, step, op->count, op->sweep);
}
