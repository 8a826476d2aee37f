// The boxes of a database of SSD's AnnotatedDatums.
#include <stdlib.h>

#include "base/numbers.h"
#include "bind/records.h"

enum { OBJECT_COLUMNS = sizeof(dnn_object) / sizeof(float) };

// A record has room for `room` objects. Returns how many it has.
static int read_objects(lua_State *L, const dnn_records *records, int64_t index,
                        dnn_object *objects, int room) {
    dnn_datum datum;
    void *owned;
    int count = 0;
    dnn_status status = dnn_records_read(records, index, &datum, &owned);
    if (status == DNN_OK) status = dnn_datum_objects(&datum, objects, room, &count);
    free(owned);
    bind_check(L, dnn_records_blame(records, index, status));
    return count;
}

// Gives f32 [records, most, columns]. The rows that a record does not need have the label -1.
static int record_objects(lua_State *L) {
    const dnn_records *records = bind_records(L, 1);
    int most = 1;
    for (int64_t i = 0; i < records->count; i++)
        most = (int)dnn_max(most, read_objects(L, records, i, NULL, 0));
    const int64_t shape[] = {records->count, most, OBJECT_COLUMNS};
    dnn_object *rows = dnn_tensor_data(bind_push_tensor(L, bind_cpu(L), DNN_F32, 3, shape));
    for (int64_t i = 0; i < records->count * most; i++) rows[i] = (dnn_object){.label = -1};
    for (int64_t i = 0; i < records->count; i++) read_objects(L, records, i, rows + i * most, most);
    return 1;
}

void bind_open_objects(lua_State *L) {
    lua_pushcfunction(L, record_objects);
    lua_setfield(L, -2, "record_objects");
}
