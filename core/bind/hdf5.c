// An HDF5 file as userdata. Like Lua's files, it returns nil and the cause when it fails.
#include <stdlib.h>

#include "bind/bind.h"
#include "hdf5/plugin.h"
#include "program/libraries.h"

static const char HDF5[] = "dnn.Hdf5File";
static const char *const KINDS[] = {"other", "text", "bytes", "integers", "floats", NULL};
static const dnn_dtype DTYPES[] = {DNN_U8, DNN_U8, DNN_U8, DNN_I32, DNN_F32};

typedef struct {
    const dnn_hdf5 *library;
    int64_t id;
    char *names;
} hdf5_file;

static int open_hdf5(lua_State *L) {
    const char *path = luaL_optstring(L, 1, NULL);
    hdf5_file *file = bind_new(L, HDF5, sizeof *file);
    file->library = dnn_optional_plugin("hdf5", "HDF5");
    return file->library && file->library->open(path, &file->id) == DNN_OK ? 1 : bind_failure(L);
}

static hdf5_file *check_file(lua_State *L) {
    hdf5_file *file = luaL_checkudata(L, 1, HDF5);
    luaL_argcheck(L, file->id > 0, 1, "the file is closed");
    return file;
}

static int file_close(lua_State *L) {
    hdf5_file *file = luaL_checkudata(L, 1, HDF5);
    if (file->id > 0) file->library->close(file->id);
    free(file->names);
    *file = (hdf5_file){0};
    return 0;
}

static int file_names(lua_State *L) {
    hdf5_file *file = check_file(L);
    size_t bytes;
    free(file->names);
    file->names = NULL;
    FILE *names = open_memstream(&file->names, &bytes);
    if (!names) bind_check(L, dnn_no_host_memory());
    dnn_status status = file->library->list(file->id, names);
    fclose(names);
    if (status != DNN_OK) return bind_failure(L);
    lua_pushlstring(L, file->names, bytes);
    return 1;
}

static int file_describe(lua_State *L) {
    const hdf5_file *file = check_file(L);
    dnn_hdf5_item item;
    if (file->library->describe(file->id, luaL_checkstring(L, 2), &item) != DNN_OK)
        return bind_failure(L);
    bind_push_integers(L, item.shape, item.rank);
    lua_pushstring(L, KINDS[item.kind]);
    return 2;
}

// Gives -1 if the count overflows.
static int64_t count_of(const dnn_hdf5_item *item) {
    int64_t count = 1;
    for (int dim = 0; dim < item->rank; dim++)
        if (item->shape[dim] < 0 || __builtin_mul_overflow(count, item->shape[dim], &count))
            return -1;
    return count;
}

// The elements come in one dimension, since a tensor of images has another order than the file.
static int file_read(lua_State *L) {
    const hdf5_file *file = check_file(L);
    const char *name = luaL_checkstring(L, 2);
    dnn_hdf5_kind kind = luaL_checkoption(L, 3, NULL, KINDS);
    dnn_hdf5_item item;
    if (file->library->describe(file->id, name, &item) != DNN_OK) return bind_failure(L);
    int64_t count = count_of(&item);
    bool fits = item.kind == kind || (item.kind > DNN_HDF5_TEXT && kind > DNN_HDF5_TEXT);
    luaL_argcheck(L, fits && kind != DNN_HDF5_OTHER && count > 0, 3, "it holds no such elements");
    void *elements = dnn_tensor_data(bind_push_tensor(L, bind_cpu(L), DTYPES[kind], 1, &count));
    return file->library->read(file->id, name, kind, elements) == DNN_OK ? 1 : bind_failure(L);
}

static int file_write(lua_State *L) {
    const hdf5_file *file = check_file(L);
    const char *name = luaL_checkstring(L, 2);
    dnn_hdf5_item item = {.kind = luaL_checkoption(L, 3, NULL, KINDS)};
    item.rank = bind_integers(L, 4, item.shape, DNN_MAX_RANK);
    size_t bytes;
    const char *elements = luaL_checklstring(L, 5, &bytes);
    int64_t count = count_of(&item);
    bool fits = count >= 0 && count <= (int64_t)bytes &&
                dnn_dtype_bytes(DTYPES[item.kind], count) == (int64_t)bytes;
    if (item.kind <= DNN_HDF5_TEXT) fits &= item.kind == DNN_HDF5_TEXT && item.rank == 1;
    luaL_argcheck(L, fits, 5, "do not match the shape");
    lua_pushboolean(L, true);
    return file->library->write(file->id, name, &item, elements) == DNN_OK ? 1 : bind_failure(L);
}

static int file_bytes(lua_State *L) {
    const hdf5_file *file = check_file(L);
    size_t bytes = 0;
    if (file->library->image(file->id, NULL, &bytes) != DNN_OK) return bind_failure(L);
    luaL_Buffer out;
    if (file->library->image(file->id, luaL_buffinitsize(L, &out, bytes), &bytes) != DNN_OK)
        return bind_failure(L);
    luaL_pushresultsize(&out, bytes);
    return 1;
}

void bind_open_hdf5(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"names", file_names}, {"describe", file_describe},
        {"read", file_read},   {"write", file_write},
        {"bytes", file_bytes}, {"__close", file_close},
        {"__gc", file_close},  {NULL, NULL},
    };
    bind_class(L, HDF5, methods);
    lua_pushcfunction(L, open_hdf5);
    lua_setfield(L, -2, "open_hdf5");
}
