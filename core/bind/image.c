// Image files. These functions return nil and a message when a file is at fault.
#include "data/image.h"
#include "bind/bind.h"
#include "data/stack.h"

static int failure(lua_State *L) {
    luaL_pushfail(L);
    lua_pushstring(L, dnn_message());
    return 2;
}

static int image_shape(lua_State *L) {
    dnn_image image;
    if (dnn_image_read(luaL_checkstring(L, 1), DNN_IMAGE_HEADER, &image) != DNN_OK)
        return failure(L);
    bind_push_integers(L, (int64_t[]){image.channels, image.height, image.width}, 3);
    return 1;
}

// The list keeps the strings alive, and the userdata that this pushes holds the pointers.
static const char *const *push_paths(lua_State *L, int list, int64_t count) {
    const char **paths = lua_newuserdatauv(L, (size_t)count * sizeof *paths, 0);
    for (int64_t i = 0; i < count; i++) {
        luaL_argcheck(L, lua_rawgeti(L, list, i + 1) == LUA_TSTRING, list, "paths are missing");
        paths[i] = lua_tostring(L, -1);
        lua_pop(L, 1);
    }
    return paths;
}

static int stack_images(lua_State *L) {
    const dnn_tensor *stack = bind_tensor(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    const char *sized_like = luaL_optstring(L, 3, NULL);
    bool holds_images = stack->dtype == DNN_U8 && stack->rank == 4 && dnn_tensor_is_dense(stack) &&
                        (stack->shape[1] == 1 || stack->shape[1] == 3) &&
                        stack->shape[2] * stack->shape[3] <= INT32_MAX;
    luaL_argcheck(L, holds_images && stack->storage->device->is_host, 1, "cannot hold images");
    if (dnn_stack_images(stack, push_paths(L, 2, stack->shape[0]), sized_like) != DNN_OK)
        return failure(L);
    lua_pushboolean(L, true);
    return 1;
}

void bind_open_image(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"image_shape", image_shape}, {"stack_images", stack_images}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
