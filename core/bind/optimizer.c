// The optimizer as userdata: an update rule, and its control block on the device.
#include "bind/bind.h"
#include "optim/update.h"

static const char OPTIMIZER[] = "dnn.Optimizer";

typedef struct {
    dnn_rule rule;
    const dnn_tensor *control; // kept alive as the user value
} optimizer;

// Leaves room for the counting to go on.
static int count_field(lua_State *L, int table, const char *name) {
    return bind_bounded_field(L, table, name, 0, 1 << 30);
}

static dnn_rule read_rule(lua_State *L, int table) {
    static const char *const methods[] = {"sgd", "adam", "rmsprop", "adagrad", "adadelta", NULL};
    static const char *const decays[] = {"l2", "l1", "decoupled", NULL};
    static const char *const trusts[] = {"none", "lars", "larc", NULL};
    return (dnn_rule){
        .method = bind_choice_field(L, table, "method", methods),
        .decay_kind = bind_choice_field(L, table, "decay_kind", decays),
        .trust_kind = bind_choice_field(L, table, "trust_kind", trusts),
        .nesterov = bind_flag_field(L, table, "nesterov"),
        .caffe = bind_flag_field(L, table, "caffe"),
        .nvcaffe = bind_flag_field(L, table, "nvcaffe"),
        .growth_interval = bind_int_field(L, table, "growth_interval"),
        .parts = bind_int_field(L, table, "parts"),
        .square_decay = (float)bind_number_field(L, table, "square_decay"),
        .eps = (float)bind_number_field(L, table, "eps"),
        .clip = (float)bind_number_field(L, table, "clip"),
        .trust = (float)bind_number_field(L, table, "trust"),
    };
}

// Returns the optimizer, and its control block as an f32 tensor that starts with the loss scale.
// `set_status` must follow.
static int new_optimizer(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    int64_t words = sizeof(dnn_control) / sizeof(float);
    optimizer *self = bind_new(L, OPTIMIZER, sizeof *self);
    self->rule = read_rule(L, 2);
    self->control = bind_push_tensor(L, device, DNN_F32, 1, &words);
    lua_pushvalue(L, -1);
    lua_setiuservalue(L, -3, 1);
    return 2;
}

static const optimizer *open_optimizer(lua_State *L) {
    const optimizer *self = luaL_checkudata(L, 1, OPTIMIZER);
    luaL_argcheck(L, self->control && self->control->storage, 1, "the optimizer is closed");
    return self;
}

static int set_status(lua_State *L) {
    const dnn_tensor *block = open_optimizer(L)->control;
    luaL_checktype(L, 2, LUA_TTABLE);
    dnn_control control = {.loss_scale = (float)bind_number_field(L, 2, "loss_scale"),
                           .steps = count_field(L, 2, "steps"),
                           .skipped = count_field(L, 2, "skipped"),
                           .skipped_in_a_row = count_field(L, 2, "skipped_in_a_row"),
                           .since_rescale = count_field(L, 2, "since_rescale")};
    dnn_device *device = block->storage->device;
    bind_check(L,
               device->backend->upload(device, dnn_tensor_data(block), &control, sizeof control));
    return 0;
}

static int get_status(lua_State *L) {
    const dnn_tensor *block = open_optimizer(L)->control;
    dnn_device *device = block->storage->device;
    dnn_control control;
    bind_check(L,
               device->backend->download(device, &control, dnn_tensor_data(block), sizeof control));
    lua_newtable(L);
    bind_set_number(L, "loss_scale", control.loss_scale);
    bind_set_number(L, "gradient_norm", control.gradient_norm);
    bind_set_integer(L, "steps", control.steps);
    bind_set_integer(L, "skipped", control.skipped);
    bind_set_integer(L, "skipped_in_a_row", control.skipped_in_a_row);
    bind_set_integer(L, "since_rescale", control.since_rescale);
    return 1;
}

// The step has the `optimizer`, and `multipliers`: { rate, decay, delay } for each slot.
void bind_read_update(lua_State *L, int step, dnn_op *op) {
    lua_getfield(L, step, "optimizer");
    const optimizer *self = luaL_checkudata(L, -1, OPTIMIZER);
    int slots = (op->count - DNN_FIRST_SLOT) / DNN_SLOT_SIZE;
    if (slots < 1) luaL_error(L, "an update needs parameters");
    size_t bytes = sizeof *op->update + (size_t)slots * sizeof op->update->multipliers[0];
    op->update = bind_allocate(L, 1, bytes);
    op->update->rule = self->rule;
    op->update->slots = slots;
    lua_getfield(L, step, "multipliers");
    for (int i = 0; i < slots; i++) {
        lua_geti(L, -1, i + 1);
        op->update->multipliers[i].rate = (float)bind_number_field(L, -1, "rate");
        op->update->multipliers[i].decay = (float)bind_number_field(L, -1, "decay");
        op->update->multipliers[i].delay = count_field(L, -1, "delay");
        lua_pop(L, 1);
    }
    lua_pop(L, 2);
}

void bind_open_optimizer(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"status", get_status}, {"set_status", set_status}, {NULL, NULL}};
    bind_class(L, OPTIMIZER, methods);
    lua_pushcfunction(L, new_optimizer);
    lua_setfield(L, -2, "optimizer");
}
