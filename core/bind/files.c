// What Lua's files cannot do: read through gzip, take checksums, and wait for the disk. Like Lua's
// own, these functions return nil and the cause when they fail.
#include <errno.h>
#include <unistd.h>
#include <zlib.h>

#include "base/numbers.h"
#include "bind/bind.h"

static const char GZIP[] = "dnn.GzipFile";

static int open_gzip(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    gzFile *file = bind_new(L, GZIP, sizeof(gzFile));
    *file = gzopen(path, "rbe");
    return *file ? 1 : luaL_fileresult(L, false, path);
}

// The result grows as data arrives, so a header that overstates a size costs no memory.
static int gzip_read(lua_State *L) {
    gzFile file = *(gzFile *)luaL_checkudata(L, 1, GZIP);
    luaL_argcheck(L, file, 1, "the file is closed");
    lua_Integer left = luaL_checkinteger(L, 2);
    luaL_Buffer bytes;
    luaL_buffinit(L, &bytes);
    while (left > 0) {
        unsigned wanted = (unsigned)dnn_min(left, 1 << 20);
        int count = gzread(file, luaL_prepbuffsize(&bytes, wanted), wanted);
        if (count <= 0) break;
        luaL_addsize(&bytes, count);
        left -= count;
    }
    int fault;
    gzerror(file, &fault);
    if (fault == Z_ERRNO) return luaL_fileresult(L, false, NULL);
    luaL_pushresult(&bytes);
    if (fault == Z_OK) return 1;
    luaL_pushfail(L);
    lua_pushstring(L, fault == Z_BUF_ERROR ? "the file is cut off" : "the gzip data is damaged");
    return 2;
}

static int gzip_close(lua_State *L) {
    gzFile *file = luaL_checkudata(L, 1, GZIP);
    if (*file) gzclose(*file);
    *file = NULL;
    return 0;
}

static int sync_file(lua_State *L) {
    const luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    luaL_argcheck(L, stream->closef, 1, "the file is closed");
    // EINVAL comes from file systems that have nothing to wait for.
    bool is_done = fflush(stream->f) == 0 && (fsync(fileno(stream->f)) == 0 || errno == EINVAL);
    return luaL_fileresult(L, is_done, NULL);
}

static int checksum(lua_State *L) {
    size_t length;
    const Bytef *bytes = (const Bytef *)luaL_checklstring(L, 1, &length);
    lua_pushinteger(L, (lua_Integer)crc32_z((uint32_t)luaL_optinteger(L, 2, 0), bytes, length));
    return 1;
}

void bind_open_files(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"read", gzip_read}, {"__close", gzip_close}, {"__gc", gzip_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"open_gzip", open_gzip}, {"sync_file", sync_file}, {"crc32", checksum}, {NULL, NULL}};
    bind_class(L, GZIP, methods);
    luaL_setfuncs(L, functions, 0);
}
