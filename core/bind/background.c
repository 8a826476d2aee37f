// What happens while Lua goes on: writing files, and saying that something is taking long.
#include <stdio.h>
#include <stdlib.h>

#include "base/task.h"
#include "bind/bind.h"
#include "tensor/file.h"

static const char WRITER[] = "dnn.Writer", NOTICE[] = "dnn.Notice";

typedef struct writer {
    dnn_task task;
    struct writer *next;
    int cause; // errno, for the file after those that are done
    size_t done, count;
    dnn_tensor_file files[]; // their strings and tensors are kept alive by the user value
} writer;

static writer *open_writers;

// os.exit would otherwise drop a checkpoint that is on its way.
__attribute__((destructor)) static void await_writers(void) {
    for (writer *each = open_writers; each; each = each->next) dnn_task_end(&each->task);
}

static void write_files(dnn_task *task) {
    writer *self = (writer *)task;
    while (self->done < self->count && !self->cause) {
        self->cause = dnn_tensor_file_write(&self->files[self->done]);
        self->done += !self->cause;
    }
}

// Pushes a field, and adds it to the list at index 3.
static void hold_field(lua_State *L, int table, const char *name) {
    lua_getfield(L, table, name);
    lua_pushvalue(L, -1);
    luaL_ref(L, 3);
}

static const char *hold_string(lua_State *L, int table, const char *name, size_t *length) {
    hold_field(L, table, name);
    if (lua_type(L, -1) != LUA_TSTRING) luaL_error(L, "%s must be a string", name);
    return lua_tolstring(L, -1, length);
}

static void read_file(lua_State *L, int table, dnn_tensor_file *file) {
    file->path = hold_string(L, table, "path", NULL);
    file->draft = hold_string(L, table, "draft", NULL);
    file->header = hold_string(L, table, "header", &file->header_bytes);
    int seal_at = bind_int_field(L, table, "seal_at");
    file->seal_at = (size_t)seal_at;
    if (seal_at < 0 || file->seal_at + DNN_SEAL_DIGITS > file->header_bytes)
        luaL_error(L, "the seal lies outside the header");
    hold_field(L, table, "tensors");
    luaL_checktype(L, -1, LUA_TTABLE);
    file->count = lua_rawlen(L, -1);
    file->tensors = lua_newuserdatauv(L, file->count * sizeof(dnn_tensor *), 0);
    luaL_ref(L, 3);
    for (size_t i = 0; i < file->count; i++) {
        lua_rawgeti(L, -1, (lua_Integer)i + 1);
        file->tensors[i] = bind_tensor(L, -1);
        if (!file->tensors[i]->storage->device->is_host) luaL_error(L, "a tensor is on a GPU");
        if (file->tensors[i]->dtype == DNN_BIT) luaL_error(L, "only a GPU reads and writes bits");
        luaL_ref(L, 3);
    }
}

static int write_later(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    lua_settop(L, 1);
    size_t count = lua_rawlen(L, 1);
    writer *self = bind_new(L, WRITER, sizeof *self + count * sizeof self->files[0]);
    lua_newtable(L);
    for (; self->count < count; self->count++) {
        lua_rawgeti(L, 1, (lua_Integer)self->count + 1);
        read_file(L, 4, &self->files[self->count]);
        lua_settop(L, 3);
    }
    lua_setiuservalue(L, 2, 1);
    bind_check(L, dnn_task_start(&self->task, write_files));
    self->next = open_writers;
    open_writers = self;
    return 1;
}

// Returns nothing while it is at work; then how many files it wrote, and why not all, with errno.
static int writer_wait(lua_State *L) {
    writer *self = luaL_checkudata(L, 1, WRITER);
    if (!dnn_task_wait(&self->task, luaL_checknumber(L, 2))) return 0;
    lua_pushinteger(L, (lua_Integer)self->done);
    lua_pushstring(L, self->cause ? strerror(self->cause) : NULL);
    lua_pushinteger(L, self->cause);
    return 3;
}

static int writer_close(lua_State *L) {
    writer *self = luaL_checkudata(L, 1, WRITER), **link = &open_writers;
    dnn_task_end(&self->task);
    while (*link && *link != self) link = &(*link)->next;
    if (*link) *link = self->next;
    return 0;
}

typedef struct {
    dnn_task task;
    double seconds;
    char text[];
} notice;

static void speak(dnn_task *task) {
    const notice *self = (notice *)task;
    if (!dnn_task_wait(task, self->seconds)) fputs(self->text, stderr);
}

static int say_later(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 1, &length);
    double seconds = luaL_checknumber(L, 2);
    notice *self = bind_new(L, NOTICE, sizeof *self + length + 1);
    memcpy(self->text, text, length + 1);
    self->seconds = seconds;
    dnn_task_start(&self->task, speak); // without a thread, nothing is said
    return 1;
}

static int notice_close(lua_State *L) {
    dnn_task_end(luaL_checkudata(L, 1, NOTICE));
    return 0;
}

void bind_open_background(lua_State *L) {
    static const luaL_Reg writer_methods[] = {
        {"wait", writer_wait}, {"__close", writer_close}, {"__gc", writer_close}, {NULL, NULL}};
    static const luaL_Reg notice_methods[] = {
        {"close", notice_close}, {"__close", notice_close}, {"__gc", notice_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"write_later", write_later}, {"say_later", say_later}, {NULL, NULL}};
    bind_class(L, WRITER, writer_methods);
    bind_class(L, NOTICE, notice_methods);
    luaL_setfuncs(L, functions, 0);
}
