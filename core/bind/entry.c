// core.so, which `require "dnnlua.core"` finds. It loads the real core from beside itself.
//
// OpenMP's threads spin for milliseconds before they sleep, which wastes a core, and stalls
// training tenfold if another process wants that core. The library reads the limit only as it
// loads, so nothing that is linked to it can set the limit in time.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "bind/bind.h"

int luaopen_dnnlua_core(lua_State *L) {
    static const char name[] = "libdnnlua.so";
    if (!getenv("OMP_WAIT_POLICY")) setenv("GOMP_SPINCOUNT", "2000", 0);
    Dl_info self;
    if (!dladdr(name, &self)) return luaL_error(L, "cannot locate dnnlua's own library");
    const char *slash = strrchr(self.dli_fname, '/');
    lua_pushlstring(L, self.dli_fname, slash ? (size_t)(slash + 1 - self.dli_fname) : 0);
    lua_pushstring(L, name);
    lua_concat(L, 2);
    void *core = dlopen(lua_tostring(L, -1), RTLD_NOW);
    lua_CFunction open = core ? (lua_CFunction)dlsym(core, __func__) : NULL;
    return open ? open(L) : luaL_error(L, "%s", dlerror());
}
