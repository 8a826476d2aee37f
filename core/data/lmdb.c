// Opens an LMDB for reading. One transaction lasts as long as the records, so the places of all
// values stay valid, and threads read them in any order without calling the library.
#include <lmdb.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "data/records.h"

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

// Reading a mapped page that the file lacks would kill the process.
static dnn_status check_length(MDB_env *env) {
    MDB_envinfo info;
    MDB_stat pages;
    struct stat facts;
    int file;
    DNN_TRY(check(mdb_env_info(env, &info)));
    DNN_TRY(check(mdb_env_stat(env, &pages)));
    DNN_TRY(check(mdb_env_get_fd(env, &file)));
    if (fstat(file, &facts) != 0) return dnn_fail("%m");
    size_t needed = (info.me_last_pgno + 1) * pages.ms_psize;
    if ((size_t)facts.st_size >= needed) return DNN_OK;
    return dnn_fail("the database is cut off, at %zu of %zu bytes; copy it again",
                    (size_t)facts.st_size, needed);
}

static dnn_status walk(dnn_records *records, MDB_cursor *cursor, size_t count) {
    records->entries = calloc(count, sizeof *records->entries);
    if (!records->entries) return dnn_no_host_memory();
    for (MDB_val key, value; records->count < (int64_t)count;) {
        DNN_TRY(check(mdb_cursor_get(cursor, &key, &value, MDB_NEXT)));
        records->entries[records->count++] =
            (dnn_entry){key.mv_data, value.mv_data, key.mv_size, value.mv_size};
    }
    return DNN_OK;
}

// The library aborts when it meets a page of the wrong kind, unless this jumps away first.
static void on_assertion(MDB_env *env, const char *text) {
    longjmp(*(jmp_buf *)mdb_env_get_userctx(env), 1);
}

static dnn_status try_walk(dnn_records *records, MDB_cursor *cursor, size_t count) {
    jmp_buf escape;
    if (setjmp(escape)) return dnn_fail("the database is damaged; copy it or make it again");
    mdb_env_set_userctx(records->env, &escape);
    mdb_env_set_assert(records->env, on_assertion);
    return walk(records, cursor, count);
}

static dnn_status make_index(dnn_records *records) {
    MDB_dbi table;
    MDB_stat facts;
    MDB_cursor *cursor;
    DNN_TRY(check(mdb_dbi_open(records->snapshot, NULL, 0, &table)));
    DNN_TRY(check(mdb_stat(records->snapshot, table, &facts)));
    if (facts.ms_entries == 0) return dnn_fail("the database holds no records");
    DNN_TRY(check(mdb_cursor_open(records->snapshot, table, &cursor)));
    dnn_status status = try_walk(records, cursor, facts.ms_entries);
    mdb_env_set_assert(records->env, NULL);
    mdb_cursor_close(cursor);
    return status;
}

dnn_status dnn_records_of_lmdb(dnn_records *records, const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0) return dnn_fail("%m");
    records->text = strdup(path);
    if (!records->text) return dnn_no_host_memory();
    unsigned flags = S_ISDIR(facts.st_mode) ? 0 : MDB_NOSUBDIR;
    // Even a reader has to write to the lock file, which a folder or a network disk may not allow.
    records->is_unlocked = begin(records, flags) != MDB_SUCCESS;
    if (records->is_unlocked) DNN_TRY(check(begin(records, flags | MDB_NOLOCK)));
    DNN_TRY(check_length(records->env));
    return make_index(records);
}
