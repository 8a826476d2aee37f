// What the bindings of records and of the loader share.
#pragma once

#include "bind/bind.h"
#include "data/example.h"

const dnn_records *bind_records(lua_State *L, int index);
dnn_decoding bind_decoding(lua_State *L, int table);

// The elements of a dense i32 tensor on the CPU.
const int32_t *bind_i32s(lua_State *L, int index, int64_t *count);
