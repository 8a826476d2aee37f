// What lets eager ops reuse their programs: digests of a call's arguments and of a graph's
// structure, and tensors that stand in for the memory of each run. They are in C because every
// eager op pays for them.
#include <stdlib.h>
#include <string.h>

#include "bind/bind.h"
#include "program/program.h"

// The arguments of `digest`, and the tables that it fills.
enum { ROOTS = 1, VALUE_CLASS, IGNORED, PLACES, VALUES, BUFFERS, OTHERS };
enum { DEEPEST = 16 };

typedef struct {
    uint64_t halves[2];
    lua_Integer counts[OTHERS + 1];
} digest;

static void mix(digest *d, uint64_t word) {
    d->halves[0] = (d->halves[0] ^ word) * 0x9e3779b97f4a7c15ull;
    d->halves[0] ^= d->halves[0] >> 32;
    d->halves[1] = (d->halves[1] + word + 1) * 0xbf58476d1ce4e5b9ull;
    d->halves[1] ^= d->halves[1] >> 29;
}

static void mix_text(digest *d, const char *text, size_t length) {
    uint64_t word = 0;
    for (size_t i = 0; i < length; i++) {
        word = word << 8 | (unsigned char)text[i];
        if (i % 8 == 7) mix(d, word);
    }
    mix(d, word ^ (uint64_t)length << 56);
}

// Returns false for anything but nil, a boolean, a number or a string.
static bool mix_scalar(lua_State *L, digest *d, int index) {
    int type = lua_type(L, index);
    if (type == LUA_TNUMBER) {
        double number = lua_tonumber(L, index);
        uint64_t bits;
        memcpy(&bits, &number, sizeof bits);
        mix(d, bits);
    } else if (type == LUA_TSTRING) {
        size_t length;
        const char *text = lua_tolstring(L, index, &length);
        mix_text(d, text, length);
    } else {
        mix(d, (uint64_t)lua_toboolean(L, index) + 2 * (uint64_t)type);
        return type == LUA_TNIL || type == LUA_TBOOLEAN;
    }
    return true;
}

// Adds the object on top of the stack to a list unless it is there, and mixes in its place.
static void mix_listed(lua_State *L, digest *d, int list) {
    lua_pushvalue(L, -1);
    lua_rawget(L, PLACES);
    lua_Integer place = lua_tointeger(L, -1);
    lua_pop(L, 1);
    if (place == 0) {
        place = ++d->counts[list];
        lua_pushvalue(L, -1);
        lua_rawseti(L, list, place);
        lua_pushvalue(L, -1);
        lua_pushinteger(L, place);
        lua_rawset(L, PLACES);
    }
    mix(d, (uint64_t)place * 8 + (uint64_t)list);
}

static bool is_value(lua_State *L) {
    if (!lua_getmetatable(L, -1)) return false;
    bool is_same = lua_rawequal(L, -1, VALUE_CLASS);
    lua_pop(L, 1);
    return is_same;
}

static void mix_fields(lua_State *L, digest *d, int depth);

// Pops an item, and mixes it in.
static void mix_item(lua_State *L, digest *d, int depth) {
    int type = lua_type(L, -1);
    if (type == LUA_TTABLE) {
        if (is_value(L)) mix_listed(L, d, VALUES);
        else mix_fields(L, d, depth + 1);
    } else if (type == LUA_TUSERDATA) {
        const dnn_tensor *tensor = luaL_testudata(L, -1, "dnn.Tensor");
        mix_listed(L, d, tensor ? BUFFERS : OTHERS);
        mix(d, tensor ? (uint64_t)tensor->offset : (uintptr_t)lua_touserdata(L, -1));
    } else {
        mix_scalar(L, d, -1);
    }
    lua_pop(L, 1);
}

// Mixes in the table on top of the stack. A depth of 0 means a value, which has fields to ignore.
static void mix_fields(lua_State *L, digest *d, int depth) {
    if (depth > DEEPEST) luaL_error(L, "a value has a field that holds itself");
    luaL_checkstack(L, 6, NULL);
    for (lua_pushnil(L); lua_next(L, -2);) {
        lua_pushvalue(L, -2);
        if (depth == 0 && lua_rawget(L, IGNORED) != LUA_TNIL) {
            lua_pop(L, 2);
            continue;
        }
        lua_copy(L, -3, -1);
        mix_item(L, d, depth);
        mix_item(L, d, depth);
    }
    mix(d, (uint64_t)depth);
}

typedef struct {
    double id;
    lua_Integer place;
} ranked;

static int by_id(const void *a, const void *b) {
    double first = ((const ranked *)a)->id, second = ((const ranked *)b)->id;
    return (first > second) - (first < second);
}

// Mixes in the order in which the values are computed. Those in memory already have none.
static void mix_order(lua_State *L, digest *d) {
    ranked few[32];
    size_t all = (size_t)d->counts[VALUES], count = 0;
    ranked *order = all <= 32 ? few : lua_newuserdatauv(L, all * sizeof *order, 0);
    for (lua_Integer place = 1; place <= d->counts[VALUES]; place++) {
        lua_rawgeti(L, VALUES, place);
        lua_getfield(L, -1, "id");
        if (lua_getfield(L, -2, "buffer") == LUA_TNIL)
            order[count++] = (ranked){lua_tonumber(L, -2), place};
        lua_pop(L, 3);
    }
    if (count < 2) return;
    qsort(order, count, sizeof *order, by_id);
    for (size_t i = 0; i < count; i++) mix(d, (uint64_t)order[i].place);
}

static int digest_graph(lua_State *L) {
    for (int i = ROOTS; i <= IGNORED; i++) luaL_checktype(L, i, LUA_TTABLE);
    lua_settop(L, IGNORED);
    lua_createtable(L, 0, 8);
    for (int list = VALUES; list <= OTHERS; list++) lua_createtable(L, list == OTHERS ? 0 : 4, 0);
    digest d = {0};
    lua_pushvalue(L, ROOTS);
    mix_item(L, &d, 0);
    for (lua_Integer place = 1; place <= d.counts[VALUES]; place++) { // the list grows meanwhile
        lua_rawgeti(L, VALUES, place);
        mix_fields(L, &d, 0);
        lua_pop(L, 1);
    }
    mix_order(L, &d);
    lua_settop(L, OTHERS);
    lua_pushlstring(L, (const char *)d.halves, sizeof d.halves);
    lua_insert(L, VALUES);
    return 4;
}

// The tensors of a call, which is what `signature` lists.
enum { MOST_TENSORS = 64 };
typedef struct {
    digest digest;
    const dnn_storage *storages[MOST_TENSORS];
    int count, list;
} call;

// The program for `x * x` says nothing about `x * y`, so it counts which tensors share memory.
static bool sign_tensor(lua_State *L, call *c, const dnn_tensor *tensor, int index) {
    if (!tensor->storage || c->count == MOST_TENSORS) return false;
    int first = 0;
    c->storages[c->count] = tensor->storage;
    while (c->storages[first] != tensor->storage) first++;
    mix(&c->digest, (uintptr_t)tensor->storage->device);
    mix(&c->digest, (uint64_t)(first << 16 | tensor->rank << 8 | (int)tensor->dtype));
    mix(&c->digest, (uint64_t)tensor->offset);
    for (int i = 0; i < tensor->rank; i++) {
        mix(&c->digest, (uint64_t)tensor->shape[i]);
        mix(&c->digest, (uint64_t)tensor->stride[i]);
    }
    lua_pushvalue(L, index);
    lua_rawseti(L, c->list, ++c->count);
    return true;
}

// A shape hides its metatable, and is plain too.
static bool is_plain(lua_State *L, int table) {
    if (!lua_getmetatable(L, table)) return true;
    bool is_hidden = lua_getfield(L, -1, "__metatable") == LUA_TBOOLEAN && !lua_toboolean(L, -1);
    lua_pop(L, 2);
    return is_hidden;
}

// If this fails, it may leave more on the stack.
static bool sign(lua_State *L, call *c, int index, int depth) {
    int type = lua_type(L, index);
    mix(&c->digest, (uint64_t)(type << 1 | lua_isinteger(L, index)));
    if (type == LUA_TUSERDATA) {
        const dnn_tensor *tensor = luaL_testudata(L, index, "dnn.Tensor");
        if (tensor) return sign_tensor(L, c, tensor, index);
        mix(&c->digest, (uintptr_t)lua_touserdata(L, index)); // a device stays open for ever
        return luaL_testudata(L, index, "dnn.Device") != NULL;
    }
    if (type != LUA_TTABLE) return mix_scalar(L, &c->digest, index);
    if (depth == DEEPEST || !lua_checkstack(L, 5) || !is_plain(L, index)) return false;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        int top = lua_gettop(L);
        if (!sign(L, c, top - 1, depth + 1) || !sign(L, c, top, depth + 1)) return false;
    }
    mix(&c->digest, UINT64_MAX);
    return true;
}

static int signature(lua_State *L) {
    call c;
    lua_createtable(L, 4, 0);
    c.digest.halves[0] = c.digest.halves[1] = 0, c.count = 0, c.list = lua_gettop(L);
    for (int i = 1; i < c.list; i++)
        if (!sign(L, &c, i, 0)) return 0;
    lua_pushinteger(L, (lua_Integer)(c.digest.halves[0] ^ c.digest.halves[1]));
    lua_insert(L, -2);
    return 2;
}

static void lend(const dnn_tensor *stand_in, const dnn_tensor *owner) {
    stand_in->storage->data = owner->storage->data;
    stand_in->storage->bytes = owner->storage->bytes;
}

static int new_stand_in(lua_State *L) {
    const dnn_tensor *like = bind_tensor(L, 1);
    dnn_tensor *tensor = bind_new(L, "dnn.Tensor", sizeof *tensor);
    dnn_storage *storage = bind_allocate(L, 1, sizeof *storage);
    *storage = (dnn_storage){.device = like->storage->device, .references = 1, .is_borrowed = true};
    *tensor = *like;
    tensor->storage = storage;
    lend(tensor, like);
    return 1;
}

static lua_Integer read_place(lua_State *L, lua_Integer index) {
    lua_rawgeti(L, 4, index);
    lua_Integer place = lua_tointeger(L, -1);
    lua_pop(L, 1);
    return place;
}

static const dnn_tensor *push_owner(lua_State *L, const dnn_tensor *like, lua_Integer place) {
    if (lua_rawgeti(L, 3, place) != LUA_TNIL) return bind_tensor(L, -1);
    lua_pop(L, 1);
    const dnn_tensor *owner =
        bind_push_tensor(L, like->storage->device, like->dtype, like->rank, like->shape);
    lua_pushvalue(L, -1);
    lua_rawseti(L, 3, place);
    return owner;
}

static int run_on(lua_State *L) {
    dnn_program *program = luaL_checkudata(L, 1, "dnn.Program");
    luaL_argcheck(L, program->device, 1, "the program is closed");
    for (int i = 2; i <= 3; i++) luaL_checktype(L, i, LUA_TTABLE);
    bool has_places = lua_istable(L, 4);
    for (lua_Integer i = 1; lua_rawgeti(L, 2, i) != LUA_TNIL; i++) {
        const dnn_tensor *stand_in = bind_tensor(L, -1);
        const dnn_tensor *owner = push_owner(L, stand_in, has_places ? read_place(L, i) : i);
        if (!stand_in->storage->is_borrowed || owner->storage->device != stand_in->storage->device)
            luaL_error(L, "a tensor on %s cannot be used on %s", owner->storage->device->name,
                       program->device->name);
        lend(stand_in, owner);
        lua_pop(L, 2);
    }
    program->has_run = false; // a recording would keep this run's addresses
    bind_check(L, dnn_program_run(program));
    return 0;
}

void bind_open_eager(lua_State *L) {
    static const luaL_Reg functions[] = {{"digest", digest_graph},
                                         {"signature", signature},
                                         {"stand_in", new_stand_in},
                                         {"run_on", run_on},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
