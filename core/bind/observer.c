// Lets Lua watch a user's code while it is traced, and check quickly that what it read is the same.
//
// The hook is in C because nearly all calls in a trace are the library's own, which it must pass
// over cheaply, and because Lua's debug library does not say which instruction comes next.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "bind/bind.h"

// The start of a CallInfo (lstate.h), which is the same from Lua 5.4.0 to 5.4.8. For any other,
// jit/bytecode.lua tries `next_instruction` on known code before the first trace.
_Static_assert(LUA_VERSION_NUM == 504, "the observer reads Lua 5.4's frames and instructions");
typedef struct {
    void *function, *top, *previous, *next;
    const uint32_t *next_instruction;
} frame;

enum { IN_LIBRARY = LUA_MASKCALL | LUA_MASKRET, IN_USER_CODE = IN_LIBRARY | LUA_MASKCOUNT };

static char library[4096]; // how the names of the library's chunks start; also a registry key
static size_t library_length;

// The observer's last answer: it follows a number, which any instruction could use.
static bool wants_all;

// The opcodes of lopcodes.h that reach a table or an upvalue, or that test for equality.
enum { GETUPVAL = 9, NEWTABLE = 19, SELF = 20, LEN = 52, EQ = 57, EQK = 60, EQI = 61 };

static bool touches_variable(uint32_t instruction) {
    uint32_t opcode = instruction & 0x7f;
    if (opcode >= GETUPVAL && opcode <= SELF) return opcode != NEWTABLE;
    return opcode == LEN || opcode == EQ || opcode == EQK || opcode == EQI;
}

static bool is_library(const lua_Debug *info) {
    return strncmp(info->source, library, library_length) == 0;
}

// A C function, such as pcall, counts as the Lua code that called it.
static bool is_user_code(lua_State *L, int level) {
    lua_Debug info;
    while (lua_getstack(L, level++, &info)) {
        lua_getinfo(L, "S", &info);
        if (*info.what != 'C') return !is_library(&info);
    }
    return false;
}

static uint32_t instruction(const lua_Debug *event) {
    return ((const frame *)event->i_ci)->next_instruction[-1];
}

static void tell_observer(lua_State *L, lua_Debug *event) {
    if (event->event == LUA_HOOKCOUNT && !wants_all && !touches_variable(instruction(event)))
        return;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, library) != LUA_TFUNCTION) return;
    lua_getinfo(L, "f", event);
    lua_pushlightuserdata(L, event->i_ci);
    if (event->event != LUA_HOOKCOUNT) lua_pushnil(L);
    else lua_pushinteger(L, instruction(event));
    lua_call(L, 3, 1);
    wants_all = lua_toboolean(L, -1);
}

static void hook(lua_State *L, lua_Debug *event) {
    bool was_user = lua_gethookmask(L) == IN_USER_CODE, is_user = was_user;
    if (event->event != LUA_HOOKCOUNT) is_user = is_user_code(L, event->event == LUA_HOOKRET);
    if (event->event != LUA_HOOKRET && (was_user || is_user)) tell_observer(L, event);
    // Ctrl-C may have put its own hook in place meanwhile.
    if (is_user != was_user && lua_gethook(L) == hook)
        lua_sethook(L, hook, is_user ? IN_USER_CODE : IN_LIBRARY, 1);
}

static int observe(lua_State *L) {
    const char *prefix = luaL_checklstring(L, 1, &library_length);
    library_length = library_length < sizeof library ? library_length : sizeof library;
    memcpy(library, prefix, library_length);
    lua_settop(L, 2);
    wants_all = true;
    bool starts = !lua_isnil(L, 2);
    lua_rawgetp(L, LUA_REGISTRYINDEX, library);
    lua_insert(L, 2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, library);
    if (starts) lua_sethook(L, hook, IN_LIBRARY, 1);
    else if (lua_gethook(L) == hook) lua_sethook(L, NULL, 0, 0);
    return 1;
}

// For a count hook in Lua: the instruction that it has interrupted, at a level of the stack.
static int next_instruction(lua_State *L) {
    lua_Debug info;
    bool is_found = lua_getstack(L, (int)luaL_checkinteger(L, 1), &info);
    luaL_argcheck(L, is_found && lua_getinfo(L, "S", &info) && *info.what != 'C', 1,
                  "no Lua function runs at that level");
    lua_Debug callee; // its frame is the next in the list, unless the fields have moved
    lua_getstack(L, (int)lua_tointeger(L, 1) - 1, &callee);
    if (((const frame *)info.i_ci)->next != callee.i_ci) luaL_error(L, "Lua's frames are unknown");
    lua_pushinteger(L, instruction(&info));
    return 1;
}

// The arguments of `first_change`.
enum { HOLDERS = 1, KEYS, EXPECTED, METATABLE_KEY };

// Pushes what a variable holds, given its holder and key on top of the stack.
static void push_variable(lua_State *L) {
    if (lua_isfunction(L, -2)) {
        lua_getupvalue(L, -2, (int)lua_tointeger(L, -1));
    } else if (lua_rawequal(L, -1, METATABLE_KEY)) {
        if (!lua_getmetatable(L, -2)) lua_pushnil(L);
    } else if (!lua_isnil(L, -1)) {
        lua_rawget(L, -2);
    } else {
        lua_Integer count = 0;
        for (; lua_next(L, -2); count++) lua_pop(L, 1);
        lua_pushinteger(L, count);
    }
}

// Compares the two items on top of the stack. Lua's == takes 1 for 1.0 and 0.0 for -0.0, and a NaN
// for nothing.
static bool are_same(lua_State *L) {
    bool is_equal = lua_rawequal(L, -1, -2);
    if (lua_type(L, -1) != LUA_TNUMBER) return is_equal;
    if (lua_isinteger(L, -1)) return is_equal && lua_isinteger(L, -2);
    if (lua_type(L, -2) != LUA_TNUMBER || lua_isinteger(L, -2)) return false;
    double a = lua_tonumber(L, -1), b = lua_tonumber(L, -2);
    return is_equal ? !signbit(a) == !signbit(b) : isnan(a) && isnan(b);
}

static int first_change(lua_State *L) {
    for (int i = HOLDERS; i <= METATABLE_KEY; i++) luaL_checktype(L, i, LUA_TTABLE);
    for (lua_Integer i = 1; lua_settop(L, METATABLE_KEY), lua_rawgeti(L, HOLDERS, i); i++) {
        luaL_argcheck(L, lua_istable(L, -1) || lua_isfunction(L, -1), 1, "it holds no variables");
        lua_rawgeti(L, KEYS, i);
        push_variable(L);
        lua_rawgeti(L, EXPECTED, i);
        if (are_same(L)) continue;
        lua_pushinteger(L, i);
        return 1;
    }
    return 0;
}

// What a trace has made for itself needs no guard. Lua tells its allocator the type of each new
// object, so one that stands in for it during a trace can note them. An entry stays when its object
// is freed, since whatever gets that address next is newer still.
typedef struct {
    const void *address;
    uint64_t era; // how many traces had begun by then
} birth;

static struct {
    lua_Alloc allocate; // Lua's own, with its argument
    void *argument;
    birth *slots; // a hash table
    size_t capacity, count, traces, backdating;
    uint64_t era;
} births;

enum { FIRST_CAPACITY = 1 << 12 };

static birth *find_birth(birth *slots, size_t capacity, const void *address) {
    size_t at = (size_t)((uintptr_t)address * UINT64_C(0x9e3779b97f4a7c15) >> 32) % capacity;
    while (slots[at].address && slots[at].address != address) at = (at + 1) % capacity;
    return &slots[at];
}

static bool grow_births(void) {
    size_t capacity = births.capacity ? 4 * births.capacity : FIRST_CAPACITY;
    birth *slots = calloc(capacity, sizeof *slots);
    if (!slots) return false;
    for (size_t i = 0; i < births.capacity; i++)
        if (births.slots[i].address)
            *find_birth(slots, capacity, births.slots[i].address) = births.slots[i];
    free(births.slots);
    births.slots = slots;
    births.capacity = capacity;
    return true;
}

static void *allocate_and_note(void *argument, void *block, size_t type, size_t bytes) {
    const size_t upvalue = LUA_NUMTYPES; // lobject.h's LUA_TUPVAL
    bool is_noted = !block && (type == LUA_TTABLE || type == LUA_TFUNCTION || type == LUA_TTHREAD ||
                               type == upvalue);
    if (is_noted && births.count >= births.capacity / 2 && !grow_births()) return NULL;
    void *made = births.allocate(argument, block, type, bytes);
    if (is_noted && made) {
        birth *slot = find_birth(births.slots, births.capacity, made);
        births.count += !slot->address;
        *slot = (birth){made, births.backdating ? 0 : births.era};
    }
    return made;
}

static const char ERA[] = "dnn.Era";

static int begin_era(lua_State *L) {
    uint64_t *era = bind_new(L, ERA, sizeof *era);
    *era = ++births.era;
    if (births.traces++ == 0) {
        births.allocate = lua_getallocf(L, &births.argument);
        lua_setallocf(L, allocate_and_note, births.argument);
    }
    return 1;
}

static int end_era(lua_State *L) {
    uint64_t *era = luaL_checkudata(L, 1, ERA);
    if (*era && --births.traces == 0) {
        lua_setallocf(L, births.allocate, births.argument);
        free(births.slots);
        births.slots = NULL;
        births.capacity = births.count = 0;
    }
    *era = 0;
    return 0;
}

// What a function makes here counts as older than every trace.
static int call_before(lua_State *L) {
    luaL_checkudata(L, 1, ERA);
    luaL_checktype(L, 2, LUA_TFUNCTION);
    births.backdating++;
    int status = lua_pcall(L, lua_gettop(L) - 2, 0, 0);
    births.backdating--;
    lua_pushboolean(L, status == LUA_OK);
    return 1;
}

static int is_older(lua_State *L) {
    const uint64_t *era = luaL_checkudata(L, 1, ERA);
    luaL_argcheck(L, *era, 1, "it has been closed");
    lua_State *thread = lua_tothread(L, 2);
    const void *address = thread ? lua_getextraspace(thread) : lua_topointer(L, 2);
    lua_pushboolean(L, !births.slots ||
                           find_birth(births.slots, births.capacity, address)->era < *era);
    return 1;
}

void bind_open_observer(lua_State *L) {
    static const luaL_Reg functions[] = {{"observe", observe},
                                         {"next_instruction", next_instruction},
                                         {"first_change", first_change},
                                         {"begin_era", begin_era},
                                         {NULL, NULL}};
    static const luaL_Reg methods[] = {{"is_older", is_older},
                                       {"call_before", call_before},
                                       {"__close", end_era},
                                       {"__gc", end_era},
                                       {NULL, NULL}};
    bind_class(L, ERA, methods);
    luaL_setfuncs(L, functions, 0);
}
