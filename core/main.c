// The dnnlua program: a Lua state with the core in it. lua/dnnlua/cli does the rest.
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static lua_State *state;

static void raise_interrupt(lua_State *L, lua_Debug *event) {
    lua_sethook(L, NULL, 0, 0);
    lua_pushliteral(L, "interrupted!");
    lua_error(L);
}

// Setting a hook is all that a signal handler may do to a running state.
static void on_interrupt(int number) {
    lua_sethook(state, raise_interrupt, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
}

// While this is on, Ctrl-C raises a Lua error. A second one ends the process, in case C is stuck.
static int catch_interrupt(lua_State *L) {
    struct sigaction action = {.sa_handler = lua_toboolean(L, 1) ? on_interrupt : SIG_DFL,
                               .sa_flags = SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    return 0;
}

// Puts `patterns`, in which "@" stands for `folder`, at the front of package[field].
static void prepend_path(lua_State *L, const char *field, const char *patterns,
                         const char *folder) {
    lua_getglobal(L, LUA_LOADLIBNAME);
    luaL_gsub(L, patterns, "@", folder);
    lua_getfield(L, -2, field);
    lua_concat(L, 2);
    lua_setfield(L, -2, field);
    lua_pop(L, 1);
}

// OpenMP's threads spin for milliseconds before they sleep, which wastes a core, and stalls
// training tenfold if another process wants that core. The library reads the limit only as it
// loads, so the core is loaded here instead of being linked.
static void preload_core(lua_State *L, const char *prefix) {
    if (!getenv("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "2000", 0);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_getglobal(L, LUA_LOADLIBNAME);
    lua_getfield(L, -1, "loadlib");
    lua_pushfstring(L, "%s/lib/libdnnlua.so", prefix);
    lua_pushliteral(L, "luaopen_dnnlua_core");
    lua_call(L, 2, 2);
    if (lua_isnil(L, -2)) lua_error(L);
    lua_pop(L, 1);
    lua_setfield(L, -3, "dnnlua.core");
}

// The program is PREFIX/bin/dnnlua. PREFIX/lua is the library, or a link to it, and
// PREFIX/lib/lua holds the modules that `make dist` bundles.
static void find_modules(lua_State *L) {
    char prefix[PATH_MAX], library[PATH_MAX];
    if (!realpath("/proc/self/exe", prefix)) luaL_error(L, "cannot read /proc/self/exe");
    for (char *slash, up = 0; up < 2 && (slash = strrchr(prefix, '/')); up++) *slash = '\0';
    if (!realpath(lua_pushfstring(L, "%s/lua", prefix), library))
        luaL_error(L, "%s/lua is missing; link to the program instead of copying it", prefix);
    prepend_path(L, "cpath", "@/lib/lua/?.so;", prefix);
    prepend_path(L, "path", "@/lib/lua/?.lua;@/lib/lua/?/init.lua;", prefix);
    prepend_path(L, "path", "@/?.lua;@/?/init.lua;", library);
    preload_core(L, prefix);
}

// Calls require("dnnlua.cli").main(argv, catch_interrupt).
static int start(lua_State *L) {
    char **argv = lua_touserdata(L, 1);
    luaL_openlibs(L);
    find_modules(L);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "dnnlua.cli");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "main");
    lua_newtable(L);
    for (int i = 0; argv[i]; i++) {
        lua_pushstring(L, argv[i]);
        lua_rawseti(L, -2, i);
    }
    lua_pushcfunction(L, catch_interrupt);
    lua_call(L, 2, 1);
    return 1;
}

int main(int argc, char **argv) {
    state = luaL_newstate();
    if (!state) {
        fputs("dnnlua: out of memory\n", stderr);
        return EXIT_FAILURE;
    }
    lua_pushcfunction(state, start);
    lua_pushlightuserdata(state, argv);
    int status = EXIT_FAILURE;
    if (lua_pcall(state, 1, 1, 0) == LUA_OK) status = (int)lua_tointeger(state, -1);
    else fprintf(stderr, "dnnlua: %s\n", lua_tostring(state, -1));
    lua_close(state);
    return status;
}
