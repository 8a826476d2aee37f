// The ranks of a job: starting them, and what they tell each other.
#include "program/ranks.h"

#include <limits.h>

#include "bind/bind.h"

static dnn_ranks ranks;

static int start_ranks(lua_State *L) {
    double timeout = luaL_checknumber(L, 1);
    luaL_argcheck(L, timeout >= 0, 1, "must be 0 or more");
    if (!dnn_world && dnn_ranks_start(timeout, &ranks) != DNN_OK) return bind_failure(L);
    lua_pushinteger(L, ranks.rank);
    lua_pushinteger(L, ranks.count);
    lua_pushinteger(L, ranks.local_rank);
    return 3;
}

static int gather(lua_State *L) {
    size_t length, total = 0;
    const char *own = luaL_checklstring(L, 1, &length);
    luaL_argcheck(L, dnn_world, 1, "the ranks have not started");
    int *sizes = lua_newuserdatauv(L, (size_t)ranks.count * sizeof *sizes, 0);
    bind_check(L, dnn_world->gather_sizes(length < INT_MAX ? (int)length : INT_MAX, sizes));
    for (int i = 0; i < ranks.count; i++) total += (size_t)sizes[i];
    if (total >= INT_MAX) luaL_error(L, "the ranks cannot exchange 2 GiB at once");
    char *all = lua_newuserdatauv(L, total, 0);
    if (total > 0) bind_check(L, dnn_world->gather(own, sizes, all));
    lua_createtable(L, ranks.count, 0);
    for (int i = 0; i < ranks.count; all += sizes[i++]) {
        lua_pushlstring(L, all, (size_t)sizes[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

static const dnn_link *link_of(lua_State *L, const dnn_device *device) {
    luaL_argcheck(L, device->backend->link, 1, "such devices cannot be linked");
    return device->backend->link;
}

static int invite(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    char invitation[DNN_INVITATION_BYTES] = {0};
    if (link_of(L, device)->invite(device, ranks.rank == 0, invitation) != DNN_OK)
        return bind_failure(L);
    lua_pushlstring(L, invitation, sizeof invitation);
    return 1;
}

static int join(lua_State *L) {
    dnn_device *device = bind_device(L, 1);
    size_t length;
    const char *invitation = luaL_checklstring(L, 2, &length);
    const dnn_link *link = link_of(L, device);
    luaL_argcheck(L, dnn_world && link->join && length == DNN_INVITATION_BYTES, 2, "not invited");
    bind_check(L, link->join(device, invitation, ranks.rank, ranks.count));
    return 0;
}

void bind_open_ranks(lua_State *L) {
    static const luaL_Reg functions[] = {{"start_ranks", start_ranks},
                                         {"gather", gather},
                                         {"invite", invite},
                                         {"join", join},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
