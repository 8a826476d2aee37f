// Opens an LMDB for reading. One transaction lasts as long as the records, so the places of all
// values stay valid, and threads read them in any order without calling the library.
#include <fcntl.h>
#include <limits.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "records/lmdb_check.h"
#include "records/records.h"

static dnn_status check(int result) {
    return result == MDB_SUCCESS ? DNN_OK : dnn_fail("%s", mdb_strerror(result));
}

static int begin(dnn_records *records, unsigned flags) {
    int result = mdb_env_create(&records->env);
    if (result != MDB_SUCCESS) return result;
    // Caffe's tools ask for a terabyte. A size that is too small is raised to what is in use.
    mdb_env_set_mapsize(records->env, 1);
    result = mdb_env_open(records->env, records->text, flags | MDB_RDONLY | MDB_NOTLS, 0664);
    if (result == MDB_SUCCESS)
        result = mdb_txn_begin(records->env, NULL, MDB_RDONLY, &records->snapshot);
    if (result == MDB_SUCCESS) return result;
    mdb_env_close(records->env);
    records->env = NULL;
    return result;
}

static dnn_status check_headers(const char *path, bool is_folder) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s%s", path, is_folder ? "/data.mdb" : "");
    int file = open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not block it
    if (file < 0) return dnn_fail("%m");
    dnn_status status = dnn_lmdb_check_headers(file);
    close(file);
    return status;
}

static dnn_status walk(dnn_records *records, MDB_cursor *cursor, size_t count) {
    records->entries = calloc(count, sizeof *records->entries);
    if (!records->entries) return dnn_no_host_memory();
    for (MDB_val key, value; records->count < (int64_t)count;) {
        DNN_TRY(check(mdb_cursor_get(cursor, &key, &value, MDB_NEXT)));
        records->entries[records->count++] =
            (dnn_entry){key.mv_data, value.mv_data, key.mv_size, value.mv_size, DNN_SOUND};
    }
    return DNN_OK;
}

static dnn_status make_index(dnn_records *records) {
    MDB_dbi table;
    MDB_stat facts;
    MDB_cursor *cursor;
    int file;
    DNN_TRY(check(mdb_env_get_fd(records->env, &file)));
    DNN_TRY(dnn_lmdb_check_tree(file, mdb_txn_id(records->snapshot)));
    DNN_TRY(check(mdb_dbi_open(records->snapshot, NULL, 0, &table)));
    DNN_TRY(check(mdb_stat(records->snapshot, table, &facts)));
    DNN_TRY(check(mdb_cursor_open(records->snapshot, table, &cursor)));
    dnn_status status = walk(records, cursor, facts.ms_entries);
    mdb_cursor_close(cursor);
    return status;
}

dnn_status dnn_records_of_lmdb(dnn_records *records, const char *path, bool locks) {
    struct stat facts;
    if (stat(path, &facts) != 0) return dnn_fail("%m");
    records->text = strdup(path);
    if (!records->text) return dnn_no_host_memory();
    DNN_TRY(check_headers(path, S_ISDIR(facts.st_mode)));
    unsigned flags = S_ISDIR(facts.st_mode) ? 0 : MDB_NOSUBDIR;
    // Even a reader has to write to the lock file, which a folder or a network disk may not allow.
    records->is_unlocked = !locks || begin(records, flags) != MDB_SUCCESS;
    if (records->is_unlocked) DNN_TRY(check(begin(records, flags | MDB_NOLOCK)));
    return make_index(records);
}
