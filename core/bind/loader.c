// Raw batches: the loader, which makes them from records, and the planner, which makes those of
// images that are already on the device.
#include "loader/loader.h"

#include "base/numbers.h"
#include "bind/records.h"
#include "loader/planner.h"
#include "loader/random.h"

static const char LOADER[] = "dnn.Loader", PLANNER[] = "dnn.Planner";

enum {
    VIEW_WORDS = sizeof(dnn_view) / sizeof(int32_t),
    FRAMING_WORDS = sizeof(dnn_framing) / sizeof(float),
};

// Pushes the list that is a field, and returns its length.
static int push_list(lua_State *L, int table, const char *name, int most) {
    if (lua_getfield(L, table, name) != LUA_TTABLE || lua_rawlen(L, -1) > (size_t)most)
        luaL_error(L, "an augmentation has room for %d %s", most, name);
    return (int)lua_rawlen(L, -1);
}

enum { LARGEST_BATCH = 1 << 24, MOST_THREADS = 1024, MOST_TRIALS = 1 << 16 };

static int side_field(lua_State *L, int table, const char *name, int least) {
    return bind_bounded_field(L, table, name, least, BIND_LONGEST_SIDE);
}

static double modest_field(lua_State *L, int table, const char *name) {
    double value = bind_number_field(L, table, name);
    if (!(fabs(value) <= BIND_LONGEST_SIDE)) luaL_error(L, "an augmentation's range is too wide");
    return value;
}

static dnn_sampler read_sampler(lua_State *L, int table, const dnn_move *move) {
    static const char *const OVERLAPS[] = {"any", "union", "crop", "object", NULL};
    bool fits = move->range[0] > 0 && move->range[0] <= move->range[1] && move->range[1] <= 1;
    if (!fits) luaL_error(L, "a sampler's scales must be above 0, and at most 1");
    return (dnn_sampler){
        .scale = {move->range[0], move->range[1]},
        .aspect = {move->ratio[0], move->ratio[1]},
        .most = bind_bounded_field(L, table, "most", 0, MOST_TRIALS),
        .trials = bind_bounded_field(L, table, "trials", 0, MOST_TRIALS),
        .overlap = bind_choice_field(L, table, "overlap", OVERLAPS),
        .bounds = {modest_field(L, table, "least_overlap"), modest_field(L, table, "most_overlap")},
    };
}

static dnn_move read_move(lua_State *L, int table) {
    static const char *const KINDS[] = {"stretch",     "scale",        "cover",   "centre_crop",
                                        "random_crop", "resized_crop", "pad",     "shift",
                                        "flip_x",      "flip_y",       "rotate",  "jitter",
                                        "letterbox",   "elongate",     "distort", "cap",
                                        "expand",      "propose",      "choose",  NULL};
    dnn_move move = {
        .kind = bind_choice_field(L, table, "kind", KINDS),
        .height = side_field(L, table, "height", 0),
        .width = side_field(L, table, "width", 0),
        .range = {modest_field(L, table, "low"), modest_field(L, table, "high")},
        .ratio = {modest_field(L, table, "narrowest"), modest_field(L, table, "widest")},
        .rounds_to_even = bind_flag_field(L, table, "rounds_to_even"),
    };
    if (move.kind == DNN_PROPOSE) move.sampler = read_sampler(L, table, &move);
    return move;
}

static void read_pipeline(lua_State *L, int table, dnn_pipeline *pipeline) {
    int top = lua_gettop(L);
    pipeline->antialias = bind_flag_field(L, table, "antialias");
    pipeline->is_cubic = bind_flag_field(L, table, "is_cubic");
    pipeline->fill = (float)bind_number_field(L, table, "fill");
    pipeline->aligns_corners = bind_flag_field(L, table, "align_corners");
    pipeline->repeats_edges = bind_flag_field(L, table, "repeats_edges");
    pipeline->move_count = push_list(L, table, "moves", DNN_MOST_MOVES);
    pipeline->draw_count = push_list(L, table, "draws", DNN_MOST_DRAWS);
    for (int i = 0; i < pipeline->move_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, top + 1, i + 1);
        pipeline->moves[i] = read_move(L, top + 3);
    }
    for (int i = 0; i < pipeline->draw_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, top + 2, i + 1);
        pipeline->draws[i] = luaL_checknumber(L, -1);
        if (!(pipeline->draws[i] > 0)) luaL_error(L, "a draw's alpha must be above 0");
    }
    lua_settop(L, top);
}

// A span is { order, first, count, key }: a stretch of one epoch's order.
static int read_span(lua_State *L, int span, int64_t example_count, dnn_pick *picks, int room) {
    int64_t length, first = bind_bounded_field(L, span, "first", 1, INT32_MAX) - 1;
    int count = bind_int_field(L, span, "count");
    lua_getfield(L, span, "order");
    const int32_t *order = bind_i32s(L, -1, &length);
    lua_getfield(L, span, "key");
    uint64_t key = (uint64_t)luaL_checkinteger(L, -1);
    if (count < 0 || count > room || first + count > length) luaL_error(L, "a span does not fit");
    for (int i = 0; i < count; i++) {
        if (order[first + i] < 1 || order[first + i] > example_count)
            luaL_error(L, "there is no such example");
        picks[i] =
            (dnn_pick){.index = order[first + i] - 1, .key = dnn_random_fork(key, first + i)};
    }
    return count;
}

// Pushes the picks of a list of spans, which has their total as its `count`, and a pick's `height`
// and `width`.
static dnn_pick *push_picks(lua_State *L, int spans, int64_t example_count, int *count) {
    *count = bind_bounded_field(L, spans, "count", 1, LARGEST_BATCH);
    dnn_pick *picks = lua_newuserdatauv(L, (size_t)*count * sizeof *picks, 0);
    int top = lua_gettop(L);
    for (int done = 0, i = 1; done < *count; i++, lua_settop(L, top)) {
        luaL_argcheck(L, lua_rawgeti(L, spans, i) == LUA_TTABLE, spans, "spans are missing");
        done += read_span(L, top + 1, example_count, picks + done, *count - done);
    }
    int height = side_field(L, spans, "height", 0), width = side_field(L, spans, "width", 0);
    for (int i = 0; i < *count; i++) picks[i].height = height, picks[i].width = width;
    return picks;
}

static int new_loader(lua_State *L) {
    enum { RECORDS = 1, DECODING, PIPELINE, SETTINGS, DEVICE };
    dnn_records *records = (dnn_records *)bind_records(L, RECORDS);
    dnn_feeding feeding = {
        .records = records,
        .decoding = bind_decoding(L, DECODING),
        .first = {.height = side_field(L, SETTINGS, "height", 1),
                  .width = side_field(L, SETTINGS, "width", 1),
                  .holds_floats = bind_flag_field(L, SETTINGS, "holds_floats")},
        .first_index = bind_bounded_field(L, SETTINGS, "first_index", 1, (int)records->count) - 1,
        .needs_one_size = bind_flag_field(L, SETTINGS, "needs_one_size"),
        .may_shrink = bind_flag_field(L, SETTINGS, "may_shrink"),
        .capacity = bind_bounded_field(L, SETTINGS, "capacity", 1, INT32_MAX),
        .size = bind_bounded_field(L, SETTINGS, "size", 1, LARGEST_BATCH),
        .class_count = bind_bounded_field(L, SETTINGS, "class_count", 0, INT32_MAX),
        .ignored = bind_int_field(L, SETTINGS, "ignored"),
    };
    lua_getfield(L, SETTINGS, "size_advice");
    snprintf(feeding.size_advice, sizeof feeding.size_advice, "%s",
             luaL_optstring(L, -1, "the option size, or --size, resizes them all"));
    lua_pop(L, 1);
    feeding.first.channels = feeding.decoding.channels;
    double bytes =
        (double)dnn_pixel_bytes(&feeding.first) * (double)feeding.capacity * feeding.size;
    luaL_argcheck(L, bytes > 0 && bytes < 0x1p48, SETTINGS, "a batch cannot have that size");
    read_pipeline(L, PIPELINE, &feeding.pipeline);
    feeding.layout = dnn_batch_lay_out(feeding.size, &feeding.pipeline,
                                       feeding.capacity * dnn_pixel_bytes(&feeding.first));
    int threads =
        (int)dnn_min(bind_bounded_field(L, SETTINGS, "threads", 1, INT32_MAX), MOST_THREADS);
    dnn_device *device = bind_device(L, DEVICE);
    // The records were made first, so Lua finalises them after the loader.
    dnn_loader **loader = bind_new(L, LOADER, sizeof(void *));
    lua_pushvalue(L, RECORDS);
    lua_setiuservalue(L, -2, 1);
    BIND_RETRY(L, dnn_loader_open(&feeding, device, threads, loader));
    records->loaders++;
    return 1;
}

static dnn_loader *open_loader(lua_State *L) {
    dnn_loader **loader = luaL_checkudata(L, 1, LOADER);
    luaL_argcheck(L, *loader, 1, "the loader is closed");
    return *loader;
}

static int loader_submit(lua_State *L) {
    dnn_loader *loader = open_loader(L);
    const dnn_feeding *feeding = dnn_loader_feeding(loader);
    int count;
    const dnn_pick *picks = push_picks(L, 2, feeding->records->count, &count);
    luaL_argcheck(L, count <= feeding->size, 2, "the batch is too large");
    bind_check(L, dnn_loader_submit(loader, picks, count));
    return 0;
}

// Sets a field of the table on top to a list in `block`, or to a matrix if it has columns.
static void set_part(lua_State *L, const char *name, dnn_storage *block, size_t offset,
                     dnn_dtype dtype, int64_t rows, int64_t columns) {
    dnn_tensor *part = bind_new(L, "dnn.Tensor", sizeof *part);
    *part = (dnn_tensor){
        NULL, (int64_t)offset, dtype, columns ? 2 : 1, {rows, columns}, {dnn_max(columns, 1), 1}};
    bind_check(L, dnn_tensor_attach(part, block));
    lua_setfield(L, -2, name);
}

// Pushes a table of the parts that every raw batch has.
static void push_batch(lua_State *L, dnn_storage *block, const dnn_batch_layout *at, int count) {
    lua_createtable(L, 0, 4);
    set_part(L, "views", block, 0, DNN_I32, count, VIEW_WORDS);
    set_part(L, "framings", block, at->framings, DNN_F32, count, FRAMING_WORDS);
    if (at->draw_count) set_part(L, "draws", block, at->draws, DNN_F32, count, at->draw_count);
}

static int loader_take(lua_State *L) {
    dnn_loader *loader = open_loader(L);
    const dnn_feeding *feeding = dnn_loader_feeding(loader);
    const dnn_batch_layout *at = &feeding->layout;
    dnn_storage *block;
    int count;
    if (dnn_loader_take(loader, &block, &count) != DNN_OK) return bind_failure(L);
    push_batch(L, block, at, count);
    if (dnn_records_are_datums(feeding->records))
        set_part(L, "labels", block, at->labels, DNN_I32, count, 0);
    set_part(L, "indices", block, at->indices, DNN_I32, count, 0);
    set_part(L, "pixels", block, at->pixels, feeding->first.holds_floats ? DNN_F32 : DNN_U8,
             count * dnn_round_up(feeding->capacity * feeding->first.channels,
                                  feeding->first.holds_floats ? 1 : sizeof(float)),
             0);
    return 1;
}

static int loader_close(lua_State *L) {
    dnn_loader **loader = luaL_checkudata(L, 1, LOADER);
    if (!*loader) return 0;
    dnn_records *records = (dnn_records *)dnn_loader_feeding(*loader)->records;
    dnn_loader_close(*loader);
    records->loaders--;
    *loader = NULL;
    return 0;
}

static int new_planner(lua_State *L) {
    enum { PIPELINE = 1, SIZES, CHANNELS, SIZE, DEVICE };
    int64_t numbers;
    const int32_t *sizes = bind_i32s(L, SIZES, &numbers);
    dnn_device *device = bind_device(L, DEVICE);
    lua_Integer channels = luaL_checkinteger(L, CHANNELS), size = luaL_checkinteger(L, SIZE);
    luaL_argcheck(L, channels > 0 && channels <= BIND_MOST_CHANNELS, CHANNELS, "out of range");
    luaL_argcheck(L, size > 0 && size <= LARGEST_BATCH, SIZE, "a batch cannot have that size");
    for (int64_t i = 0; i < numbers; i++)
        luaL_argcheck(L, sizes[i] >= 0 && sizes[i] <= BIND_LONGEST_SIDE, SIZES, "out of range");
    dnn_planner *planner = bind_new(L, PLANNER, sizeof *planner);
    planner->channels = (int)channels;
    planner->size = (int)size;
    planner->count = numbers / 2;
    read_pipeline(L, PIPELINE, &planner->pipeline);
    BIND_RETRY(L, dnn_planner_open(planner, sizes, device));
    return 1;
}

// A failure gives the message, and the example that it is about.
static int planner_plan(lua_State *L) {
    dnn_planner *planner = luaL_checkudata(L, 1, PLANNER);
    luaL_argcheck(L, planner->images, 1, "the planner is closed");
    int count;
    const dnn_pick *picks = push_picks(L, 2, planner->count, &count);
    luaL_argcheck(L, count <= planner->size, 2, "the batch is too large");
    for (int i = 0; i < count; i++) {
        if (dnn_planner_fill(planner, picks[i], i) == DNN_OK) continue;
        bind_failure(L);
        lua_pushinteger(L, picks[i].index + 1);
        return 3;
    }
    dnn_storage *block;
    bind_check(
        L, dnn_upload_ring_send(&planner->ring, planner->block.data, planner->layout.end, &block));
    push_batch(L, block, &planner->layout, count);
    set_part(L, "indices", block, planner->layout.indices, DNN_I32, count, 0);
    return 1;
}

static int planner_gc(lua_State *L) {
    dnn_planner_close(luaL_checkudata(L, 1, PLANNER));
    return 0;
}

void bind_open_loader(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"submit", loader_submit}, {"take", loader_take}, {"close", loader_close},
        {"__gc", loader_close},    {NULL, NULL},
    };
    static const luaL_Reg functions[] = {
        {"loader", new_loader}, {"planner", new_planner}, {NULL, NULL}};
    bind_class(L, LOADER, methods);
    bind_class(L, PLANNER,
               (luaL_Reg[]){{"plan", planner_plan}, {"__gc", planner_gc}, {NULL, NULL}});
    luaL_setfuncs(L, functions, 0);
    lua_pushinteger(L, DNN_LOADER_DEPTH);
    lua_setfield(L, -2, "loader_depth");
}
