// A numbered collection of stored examples: image files, or the Datums of a database. Once it is
// open only its notes of damage change, so any thread may read it.
#pragma once

#include <stdatomic.h>

#include "records/datum.h"

enum { DNN_SOUND, DNN_DAMAGED, DNN_REPORTED };

typedef struct {
    const char *name;    // a file's path, or a key, which has no terminator
    const uint8_t *data; // in an LMDB's map
    uint32_t name_bytes, data_bytes;
    atomic_int condition; // one of those
} dnn_entry;

typedef struct dnn_store dnn_store;

typedef struct {
    int64_t count;
    dnn_entry *entries;
    char *text;          // the files' paths, or the database's
    struct MDB_env *env; // of an LMDB
    struct MDB_txn *snapshot;
    const dnn_store *store; // of another database, with its own state
    void *handle;
    atomic_int unreported; // of the damaged entries
    int loaders;           // that are open on them
    bool is_unlocked;      // they do not keep a writer from changing the database
} dnn_records;

// A kind of database that a plug-in reads.
struct dnn_store {
    dnn_status (*open)(dnn_records *records); // lists the entries of the one that `text` names
    dnn_status (*get)(void *handle, const dnn_entry *entry, dnn_bytes *value, void **owned);
    void (*close)(void *handle);
};

static inline bool dnn_records_are_datums(const dnn_records *records) {
    return records->env || records->store;
}

// These start from zeroed records, which the caller closes even if they fail.
// Each of the paths ends with a zero byte.
dnn_status dnn_records_of_files(dnn_records *records, const char *paths, size_t bytes);
dnn_status dnn_records_of_lmdb(dnn_records *records, const char *path, bool locks);
dnn_status dnn_records_of_store(dnn_records *records, const char *path, const dnn_store *store);
void dnn_records_close(dnn_records *records);

// A file comes as an encoded Datum. The caller frees `owned`, which is its memory or NULL.
dnn_status dnn_records_read(const dnn_records *records, int64_t index, dnn_datum *datum,
                            void **owned);

// Notes that a record was read in spite of damage. The second gives each such index once, and then
// -1.
void dnn_records_note_damage(const dnn_records *records, int64_t index);
int64_t dnn_records_next_damaged(dnn_records *records);

// Writes how a message names a record: its path, or the database's and its key.
void dnn_records_name(const dnn_records *records, int64_t index, char *name, size_t capacity);

// Puts that name before the message, if the status is a failure.
dnn_status dnn_records_blame(const dnn_records *records, int64_t index, dnn_status status);
