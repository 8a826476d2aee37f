// Writes image files, and resizes single images.
#include "image/image.h"

#include <string.h>

#include "bind/bind.h"

// Like Lua's own, this returns nil and the cause when it fails.
static int write_image(lua_State *L) {
    static const char *const FORMATS[] = {[DNN_PNG] = "png", [DNN_JPEG] = "jpeg", NULL};
    const luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    const dnn_tensor *pixels = bind_tensor(L, 2);
    dnn_image_format format = luaL_checkoption(L, 3, NULL, FORMATS);
    int quality = (int)luaL_checkinteger(L, 4);
    luaL_argcheck(L, stream->closef, 1, "the file is closed");
    bool is_image = pixels->dtype == DNN_U8 && pixels->rank == 4 && dnn_tensor_is_dense(pixels) &&
                    dnn_tensor_count(pixels) <= INT32_MAX;
    luaL_argcheck(L, is_image && pixels->storage->device->is_host, 2, "is not an image");
    dnn_image image = {(int)pixels->shape[1], (int)pixels->shape[2], (int)pixels->shape[3],
                       .pixels = dnn_tensor_data(pixels)};
    if (dnn_image_encode(&image, format, quality, stream->f) != DNN_OK) return bind_failure(L);
    lua_pushboolean(L, true);
    return 1;
}

// Both images are u8 [H, W, C].
static int interpolate_image(lua_State *L) {
    const dnn_tensor *from = bind_tensor(L, 1);
    bool is_image = from->dtype == DNN_U8 && from->rank == 3 && dnn_tensor_count(from) <= INT32_MAX;
    luaL_argcheck(L, is_image && from->storage->device->is_host, 1, "is not an image");
    int height = bind_bounded_field(L, 2, "height", 1, INT32_MAX);
    int width = bind_bounded_field(L, 2, "width", 1, INT32_MAX);
    const int64_t shape[] = {height, width, from->shape[2]};
    void *to = dnn_tensor_data(bind_push_tensor(L, bind_cpu(L), DNN_U8, 3, shape));
    dnn_image image = {(int)from->shape[2], (int)from->shape[0], (int)from->shape[1],
                       .pixels = NULL};
    bind_check(L, dnn_image_allocate(&image));
    dnn_tensor_export(from, image.pixels);
    dnn_status status = dnn_image_interpolate(&image, height, width);
    if (status == DNN_OK) memcpy(to, image.pixels, dnn_image_bytes(&image));
    dnn_image_free(&image);
    bind_check(L, status);
    return 1;
}

void bind_open_image(lua_State *L) {
    lua_pushcfunction(L, interpolate_image);
    lua_setfield(L, -2, "interpolate_image");
    lua_pushcfunction(L, write_image);
    lua_setfield(L, -2, "write_image");
}
