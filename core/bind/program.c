// Programs as userdata, built from the list of steps that the compiler emits.
#include "program/program.h"

#include <math.h>

#include "base/numbers.h"
#include "bind/bind.h"
#include "program/check.h"
#include "tensor/sweep.h"

static const char PROGRAM[] = "dnn.Program";

static const char *const KINDS[] = {
    "sweep",         "matmul",   "conv",          "conv_data",  "conv_filter", "max_pool",
    "max_pool_grad", "avg_pool", "avg_pool_grad", "lrn",        "lrn_grad",    "gather",
    "scatter",       "resample", "update",        "all_reduce", NULL};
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
    op->has_relu = bind_flag_field(L, step, "has_relu");
    lua_getfield(L, step, "operands");
    read_operands(L, step + 1, device, op);
    op->is_narrow = bind_flag_field(L, step, "is_narrow");
    if (dnn_has_prologue(op)) op->ceiling = bind_number_field(L, step, "ceiling");
    if (lua_getfield(L, step, "window") == LUA_TTABLE) read_window(L, step + 2, &op->window);
    if (lua_getfield(L, step, "lrn") == LUA_TTABLE) read_lrn(L, step + 3, &op->lrn);
    if (op->kind == DNN_RESAMPLE) read_resample(L, step, &op->resample);
    if (op->kind == DNN_SWEEP) bind_read_sweep(L, step, op);
    if (op->kind == DNN_UPDATE) bind_read_update(L, step, op);
    bind_check(L, dnn_op_check(op, device->is_host));
}

static void read_step(lua_State *L, int table, const dnn_device *device, dnn_step *step) {
    read_op(L, table, device, &step->op);
    if (bind_flag_field(L, table, "aside_until"))
        step->aside_until = bind_int_field(L, table, "aside_until");
    if (!dnn_has_epilogue(&step->op)) return;
    lua_getfield(L, table, "epilogue");
    step->epilogue = bind_allocate(L, 1, sizeof *step->epilogue);
    dnn_op *sweep = &step->epilogue->op;
    read_op(L, lua_gettop(L), device, sweep);
    if (sweep->kind != DNN_SWEEP || sweep->sweep->fold_count > 0)
        luaL_error(L, "an epilogue must be a sweep without folds");
}

static int new_program(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    luaL_checktype(L, 3, LUA_TTABLE);
    bool tune = bind_flag_field(L, 3, "tune");
    bool deterministic = bind_flag_field(L, 3, "deterministic");
    size_t workspace = (size_t)fmin(fmax(bind_number_field(L, 3, "workspace"), 0), 0x1p60);
    int count = (int)lua_rawlen(L, 2);
    dnn_program *program = bind_new(L, PROGRAM, sizeof *program);
    int top = lua_gettop(L);
    program->device = device;
    program->steps = bind_allocate(L, (size_t)count, sizeof *program->steps);
    program->count = count;
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, 2, i + 1);
        read_step(L, top + 1, device, &program->steps[i]);
        program->steps[i].op.tune = tune;
        program->steps[i].op.deterministic = deterministic;
        program->steps[i].op.most_workspace = workspace;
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

static int program_close(lua_State *L) {
    dnn_program_release(luaL_checkudata(L, 1, PROGRAM));
    return 0;
}

void bind_open_program(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"run", program_run},
        {"profile", program_profile},
        {"__close", program_close},
        {"__gc", program_close},
        {NULL, NULL},
    };
    bind_class(L, PROGRAM, methods);
    lua_pushcfunction(L, new_program);
    lua_setfield(L, -2, "program");
}
