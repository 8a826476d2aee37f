// Turns a detector's scored boxes into detections.
#include "bind/bind.h"
#include "image/suppress.h"

enum { BOX_COLUMNS = 4 };

static void push_detection(lua_State *L, const float *row, int column) {
    static const char *const NAMES[BOX_COLUMNS] = {"x", "y", "w", "h"};
    lua_createtable(L, 0, BOX_COLUMNS + 3);
    for (int i = 0; i < BOX_COLUMNS; i++) bind_set_number(L, NAMES[i], row[i]);
    bind_set_number(L, "score", row[column]);
    bind_set_integer(L, "class", column - BOX_COLUMNS + 1);
}

static int suppress(lua_State *L) {
    const dnn_tensor *scored = bind_tensor(L, 1);
    dnn_suppression rule = {(float)luaL_checknumber(L, 2), (float)luaL_checknumber(L, 3),
                            (float)luaL_checknumber(L, 4), luaL_checkinteger(L, 5)};
    bool fits = scored->dtype == DNN_F32 && scored->rank == 2 && dnn_tensor_is_dense(scored) &&
                dnn_tensor_count(scored) <= INT32_MAX && scored->storage->device->is_host;
    luaL_argcheck(L, fits, 1, "is not a matrix on the CPU");
    const float *rows = dnn_tensor_data(scored);
    int count = (int)scored->shape[0], columns = (int)scored->shape[1];
    dnn_candidate *kept = lua_newuserdatauv(L, (size_t)count * sizeof *kept, 0);
    lua_newtable(L);
    for (int column = BOX_COLUMNS, total = 0; column < columns; column++) {
        int staying = dnn_suppress(rows, count, columns, column, rule, kept);
        for (int i = 0; i < staying; i++) {
            push_detection(L, rows + (int64_t)kept[i].row * columns, column);
            lua_rawseti(L, -2, ++total);
        }
    }
    return 1;
}

void bind_open_boxes(lua_State *L) {
    lua_pushcfunction(L, suppress);
    lua_setfield(L, -2, "suppress");
}
