// Programs as userdata, built from the list of steps that the compiler emits.
#include "program/program.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "bind/bind.h"
#include "program/check.h"
#include "tensor/sweep.h"

static const char PROGRAM[] = "dnn.Program";

static const char *const KINDS[] = {
    "sweep",     "matmul",         "matmul_sum", "conv",          "conv_data", "conv_filter",
    "attention", "attention_grad", "max_pool",   "max_pool_grad", "avg_pool",  "avg_pool_grad",
    "lrn",       "lrn_grad",       "gather",     "scatter",       "blend",     "sort",
    "scan",      "resample",       "update",     "all_reduce",    NULL};
_Static_assert(DNN_COUNT(KINDS) == DNN_OP_KINDS + 1, "every kind of op has a name");

static void read_pair(lua_State *L, int table, const char *name, int pair[2]) {
    int64_t values[2] = {0};
    lua_getfield(L, table, name);
    bind_integers(L, -1, values, 2);
    lua_pop(L, 1);
    for (int i = 0; i < 2; i++) {
        pair[i] = (int)values[i];
        if (pair[i] != values[i]) luaL_error(L, "%s is too large", name);
    }
}

static void read_window(lua_State *L, int table, dnn_window *window) {
    read_pair(L, table, "size", window->size);
    read_pair(L, table, "stride", window->stride);
    read_pair(L, table, "dilation", window->dilation);
    read_pair(L, table, "pad_before", window->pad_before);
    read_pair(L, table, "pad_after", window->pad_after);
    window->groups = bind_int_field(L, table, "groups");
    window->count_pad = bind_flag_field(L, table, "count_pad");
}

static void read_lrn(lua_State *L, int table, dnn_lrn *lrn) {
    lrn->size = bind_int_field(L, table, "size");
    lrn->alpha = bind_number_field(L, table, "alpha");
    lrn->beta = bind_number_field(L, table, "beta");
    lrn->k = bind_number_field(L, table, "k");
}

static void read_attention(lua_State *L, int step, dnn_op *op) {
    op->attention =
        (dnn_attention){bind_int_field(L, step, "heads"), bind_number_field(L, step, "scale"),
                        bind_flag_field(L, step, "is_causal")};
    if (op->attention.heads < 1 || op->count < (op->kind == DNN_ATTENTION ? 4 : 6))
        luaL_error(L, "attention needs heads, and all its operands");
}

static void read_resample(lua_State *L, int step, dnn_resample *resample) {
    resample->fill = bind_number_field(L, step, "fill");
    resample->is_shared = bind_flag_field(L, step, "is_shared");
}

// An operand is a view, or false where an optional one is absent.
static void read_operands(lua_State *L, int list, const dnn_device *device, dnn_op *op) {
    luaL_checktype(L, list, LUA_TTABLE);
    int count = (int)lua_rawlen(L, list);
    op->operands = bind_allocate(L, (size_t)count, sizeof *op->operands);
    op->count = count;
    for (int i = 0; i < count; i++) {
        dnn_tensor *operand = &op->operands[i];
        lua_rawgeti(L, list, i + 1);
        if (lua_toboolean(L, -1)) bind_view(L, -1, operand);
        if (operand->storage && operand->storage->device != device)
            luaL_error(L, "a tensor on %s cannot be used on %s", operand->storage->device->name,
                       device->name);
        lua_pop(L, 1);
    }
}

static void read_op(lua_State *L, int step, const dnn_device *device, dnn_op *op) {
    op->kind = bind_choice_field(L, step, "kind", KINDS);
    op->tf32 = bind_flag_field(L, step, "tf32");
    op->is_reversed = bind_flag_field(L, step, "is_reversed");
    op->is_distinct = bind_flag_field(L, step, "is_distinct");
    lua_getfield(L, step, "operands");
    read_operands(L, step + 1, device, op);
    if (lua_getfield(L, step, "window") == LUA_TTABLE) read_window(L, step + 2, &op->window);
    if (lua_getfield(L, step, "lrn") == LUA_TTABLE) read_lrn(L, step + 3, &op->lrn);
    if (dnn_is_attention(op)) read_attention(L, step, op);
    if (op->kind == DNN_RESAMPLE) read_resample(L, step, &op->resample);
    if (op->kind == DNN_SWEEP) bind_read_sweep(L, step, op);
    if (op->kind == DNN_UPDATE) bind_read_update(L, step, op);
}

// A product lists the sweeps attached to it by operand, each with its own operand that is the same.
static void read_attached(lua_State *L, int list, dnn_device *device, dnn_step *step) {
    if (!dnn_is_product(&step->op) || step->op.count < DNN_MOST_ATTACHED)
        luaL_error(L, "sweeps can only be attached to a product");
    for (int i = 0; i < DNN_MOST_ATTACHED; i++) {
        lua_settop(L, list);
        if (lua_geti(L, list, i + 1) != LUA_TTABLE) continue;
        dnn_step *sweep = step->attached[i] = bind_allocate(L, 1, sizeof *sweep);
        read_op(L, list + 1, device, &sweep->op);
        sweep->link = bind_int_field(L, list + 1, "link") - 1;
        if (sweep->op.kind != DNN_SWEEP || sweep->link < 0 || sweep->link >= sweep->op.count)
            luaL_error(L, "only a sweep with a link can be attached");
        sweep->is_kept = bind_flag_field(L, list + 1, "is_kept");
        if (i != DNN_EPILOGUE && !sweep->is_kept) dnn_step_link_prologue(step, i, device);
    }
}

static void read_step(lua_State *L, int table, dnn_device *device, dnn_step *step) {
    read_op(L, table, device, &step->op);
    if (bind_flag_field(L, table, "aside_until"))
        step->aside_until = bind_int_field(L, table, "aside_until");
    if (lua_getfield(L, table, "attached") == LUA_TTABLE)
        read_attached(L, lua_gettop(L), device, step);
}

static void check_step(lua_State *L, const dnn_step *step, bool can_read) {
    bind_check(L, dnn_op_check(&step->op, can_read));
    for (int i = 0; i < DNN_MOST_ATTACHED; i++)
        if (step->attached[i]) check_step(L, step->attached[i], can_read);
}

static size_t read_bytes(lua_State *L, int table, const char *name) {
    if (!bind_flag_field(L, table, name)) return 0;
    return (size_t)fmin(fmax(bind_number_field(L, table, name), 0), 0x1p60);
}

static dnn_wishes read_wishes(lua_State *L, int table) {
    dnn_wishes wishes = {.tune = bind_flag_field(L, table, "tune"),
                         .deterministic = bind_flag_field(L, table, "deterministic"),
                         .workspace = read_bytes(L, table, "workspace")};
    wishes.spare_workspace = wishes.workspace + read_bytes(L, table, "spare");
    lua_getfield(L, table, "kernel");
    snprintf(wishes.kernel, sizeof wishes.kernel, "%s", luaL_optstring(L, -1, ""));
    lua_pop(L, 1);
    return wishes;
}

// Reads a device and a step without memory. That belongs to a program, so an error leaks nothing.
static dnn_program *read_unplaced(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    dnn_program *program = bind_new(L, PROGRAM, sizeof *program);
    dnn_step *step = program->steps = bind_allocate(L, 1, sizeof *step);
    program->device = device;
    program->count = 1;
    lua_pushvalue(L, 2);
    read_step(L, lua_gettop(L), device, step);
    dnn_wishes wishes = read_wishes(L, 2);
    dnn_step_wish(step, &wishes);
    return program;
}

static int workspace_of(lua_State *L) {
    dnn_program *program = read_unplaced(L);
    check_step(L, program->steps, false);
    BIND_RETRY(L, dnn_program_prepare(program));
    lua_pushinteger(L, (lua_Integer)program->workspace);
    dnn_program_release(program);
    return 1;
}

// Whether the backend has a kernel for all of a step.
static int has_kernel(lua_State *L) {
    dnn_program *program = read_unplaced(L);
    dnn_device *device = program->device;
    const dnn_step *step = program->steps;
    const dnn_backend *backend = device->backend;
    bool has_one;
    if (dnn_step_has_attached(step)) {
        has_one = backend->absorbs && backend->absorbs(device, step);
    } else {
        bind_check(L, dnn_op_check(&step->op, false));
        has_one = step->op.count > 0 && backend->choose(device, &step->op);
    }
    dnn_program_release(program);
    lua_pushboolean(L, has_one);
    return 1;
}

static int new_program(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    luaL_checktype(L, 3, LUA_TTABLE);
    dnn_wishes wishes = read_wishes(L, 3);
    int count = (int)lua_rawlen(L, 2);
    dnn_program *program = bind_new(L, PROGRAM, sizeof *program);
    int top = lua_gettop(L);
    program->device = device;
    program->steps = bind_allocate(L, (size_t)count, sizeof *program->steps);
    program->count = count;
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, 2, i + 1);
        read_step(L, top + 1, device, &program->steps[i]);
        check_step(L, &program->steps[i], device->is_host);
        dnn_step_wish(&program->steps[i], &wishes);
        lua_settop(L, top);
    }
    BIND_RETRY(L, dnn_program_prepare(program));
    return 1;
}

static dnn_program *open_program(lua_State *L) {
    dnn_program *program = luaL_checkudata(L, 1, PROGRAM);
    luaL_argcheck(L, program->device, 1, "the program is closed");
    return program;
}

static int program_run(lua_State *L) {
    bind_check(L, dnn_program_run(open_program(L)));
    return 0;
}

static int program_profile(lua_State *L) {
    dnn_program *program = open_program(L);
    double *seconds = lua_newuserdatauv(L, (size_t)program->count * sizeof *seconds, 0);
    bind_check(L, dnn_program_profile(program, seconds));
    lua_createtable(L, program->count, 0);
    for (int i = 0; i < program->count; i++) {
        lua_pushnumber(L, seconds[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static dnn_step *check_position(lua_State *L, const dnn_program *program) {
    lua_Integer position = luaL_checkinteger(L, 2);
    luaL_argcheck(L, position >= 1 && position <= program->count, 2, "there is no such step");
    return &program->steps[position - 1];
}

static int program_kernel(lua_State *L) {
    lua_pushstring(L, check_position(L, open_program(L))->kernel);
    return 1;
}

static int program_workspace(lua_State *L) {
    const dnn_program *program = open_program(L);
    size_t bytes = program->workspace + program->aside_workspace;
    lua_pushinteger(L, (lua_Integer)bytes);
    return 1;
}

static int program_survey(lua_State *L) {
    dnn_program *program = open_program(L);
    dnn_step *step = check_position(L, program);
    dnn_survey survey = {0};
    if (program->device->backend->survey)
        bind_check(L, program->device->backend->survey(program->device, step, &survey));
    lua_createtable(L, survey.count, 0);
    for (int i = 0; i < survey.count; i++) {
        lua_newtable(L);
        lua_pushstring(L, survey.timings[i].name);
        lua_setfield(L, -2, "name");
        lua_pushnumber(L, survey.timings[i].seconds);
        lua_setfield(L, -2, "seconds");
        bind_set_integer(L, "workspace", (lua_Integer)survey.timings[i].workspace);
        lua_rawseti(L, -2, i + 1);
    }
    lua_pushnumber(L, survey.floor);
    return 2;
}

static int program_close(lua_State *L) {
    dnn_program_release(luaL_checkudata(L, 1, PROGRAM));
    return 0;
}

void bind_open_program(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"run", program_run},       {"profile", program_profile},
        {"kernel", program_kernel}, {"workspace", program_workspace},
        {"survey", program_survey}, {"__close", program_close},
        {"__gc", program_close},    {NULL, NULL},
    };
    bind_class(L, PROGRAM, methods);
    lua_pushcfunction(L, new_program);
    lua_setfield(L, -2, "program");
    lua_pushcfunction(L, has_kernel);
    lua_setfield(L, -2, "has_kernel");
    lua_pushcfunction(L, workspace_of);
    lua_setfield(L, -2, "workspace_of");
}
