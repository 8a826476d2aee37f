// The versions of the libraries in use, for `dnnlua device_query`.
#include <lmdb.h>
#include <png.h>
#include <zlib.h>
#ifdef DNN_ONEDNN
#include <dnnl.h>
#endif

#include "bind/bind.h"
#include "program/devices.h"

static void set_version(lua_State *L, const char *name, int major, int minor, int patch) {
    lua_pushfstring(L, "%d.%d.%d", major, minor, patch);
    lua_setfield(L, -2, name);
}

static int versions(lua_State *L) {
    int lmdb[3];
    mdb_version(&lmdb[0], &lmdb[1], &lmdb[2]);
    lua_newtable(L);
    set_version(L, "LMDB", lmdb[0], lmdb[1], lmdb[2]);
#ifdef DNN_ONEDNN
    const dnnl_version_t *onednn = dnnl_version();
    set_version(L, "oneDNN", onednn->major, onednn->minor, onednn->patch);
#endif
    lua_pushstring(L, png_get_libpng_ver(NULL));
    lua_setfield(L, -2, "libpng");
    lua_pushstring(L, zlibVersion());
    lua_setfield(L, -2, "zlib");
    return 1;
}

static int cuda_versions(lua_State *L) {
    dnn_gpu_versions found;
    if (dnn_gpu_read_versions(&found) != DNN_OK) return bind_failure(L);
    lua_newtable(L);
    bind_set_integer(L, "driver", found.driver);
    bind_set_integer(L, "toolkit", found.toolkit);
    bind_set_integer(L, "nvrtc", found.nvrtc);
    bind_set_integer(L, "cublas", found.cublas);
    bind_set_integer(L, "cudnn", found.cudnn);
    bind_set_integer(L, "cudnn_toolkit", found.cudnn_toolkit);
    return 1;
}

void bind_open_versions(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"versions", versions},
        {"cuda_versions", cuda_versions},
        {NULL, NULL},
    };
    luaL_setfuncs(L, functions, 0);
}
