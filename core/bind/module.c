// The module's entry point, and the helpers that read Lua's values.
#include "bind/bind.h"

#include <limits.h>
#include <stdlib.h>

void bind_check(lua_State *L, dnn_status status) {
    if (status == DNN_OK) return;
    lua_pushstring(L, dnn_message());
    lua_error(L);
}

int bind_failure(lua_State *L) {
    luaL_pushfail(L);
    lua_pushstring(L, dnn_message());
    return 2;
}

void *bind_allocate(lua_State *L, size_t count, size_t size) {
    void *memory = calloc(count > 0 ? count : 1, size);
    if (memory) return memory;
    bind_check(L, dnn_no_host_memory());
    __builtin_unreachable();
}

void bind_class(lua_State *L, const char *name, const luaL_Reg *functions) {
    luaL_newmetatable(L, name);
    luaL_setfuncs(L, functions, 0);
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_pop(L, 1);
}

void *bind_new(lua_State *L, const char *name, size_t bytes) {
    void *object = memset(lua_newuserdatauv(L, bytes, 1), 0, bytes);
    luaL_setmetatable(L, name);
    return object;
}

double bind_number_field(lua_State *L, int table, const char *name) {
    if (lua_getfield(L, table, name) != LUA_TNUMBER) luaL_error(L, "%s must be a number", name);
    double value = lua_tonumber(L, -1);
    lua_pop(L, 1);
    return value;
}

int bind_int_field(lua_State *L, int table, const char *name) {
    double value = bind_number_field(L, table, name);
    if (!(fabs(value) <= INT_MAX)) luaL_error(L, "%s is too large", name);
    return (int)value;
}

int bind_bounded_field(lua_State *L, int table, const char *name, int least, int most) {
    int value = bind_int_field(L, table, name);
    if (value < least || value > most) luaL_error(L, "%s must be from %d to %d", name, least, most);
    return value;
}

bool bind_flag_field(lua_State *L, int table, const char *name) {
    lua_getfield(L, table, name);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

int bind_choice_field(lua_State *L, int table, const char *name, const char *const choices[]) {
    lua_getfield(L, table, name);
    int choice = luaL_checkoption(L, -1, NULL, choices);
    lua_pop(L, 1);
    return choice;
}

void bind_set_number(lua_State *L, const char *name, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, name);
}

void bind_set_integer(lua_State *L, const char *name, lua_Integer value) {
    lua_pushinteger(L, value);
    lua_setfield(L, -2, name);
}

int bind_integers(lua_State *L, int list, int64_t *values, int capacity) {
    list = lua_absindex(L, list);
    luaL_checktype(L, list, LUA_TTABLE);
    if (lua_rawlen(L, list) > (size_t)capacity) luaL_error(L, "at most %d numbers fit", capacity);
    int count = (int)lua_rawlen(L, list);
    for (int i = 0; i < count; i++) {
        int is_integer;
        lua_rawgeti(L, list, i + 1);
        values[i] = lua_tointegerx(L, -1, &is_integer);
        if (!is_integer) luaL_error(L, "entry %d must be a whole number", i + 1);
        lua_pop(L, 1);
    }
    return count;
}

void bind_push_integers(lua_State *L, const int64_t *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, values[i]);
        lua_rawseti(L, -2, i + 1);
    }
}

int luaopen_dnnlua_core(lua_State *L) {
    lua_newtable(L);
    bind_open_device(L);
    bind_open_versions(L);
    bind_open_tensor(L);
    bind_open_program(L);
    bind_open_optimizer(L);
    bind_open_eager(L);
    bind_open_eigen(L);
    bind_open_observer(L);
    bind_open_system(L);
    bind_open_signals(L);
    bind_open_background(L);
    bind_open_ranks(L);
    bind_open_processes(L);
    bind_open_data(L);
    bind_open_digest(L);
    bind_open_files(L);
    bind_open_text(L);
    bind_open_image(L);
    bind_open_records(L);
    bind_open_loader(L);
    bind_open_boxes(L);
    bind_open_objects(L);
    bind_open_lmdb_writer(L);
    bind_open_hdf5(L);
    bind_open_editor(L);
    return 1;
}
