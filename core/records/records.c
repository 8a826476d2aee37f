#include "records/records.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_FILE = 1 << 30 };

dnn_status dnn_records_of_files(dnn_records *records, const char *paths, size_t bytes) {
    size_t count = 0;
    for (size_t i = 0; i < bytes; i++) count += paths[i] == '\0';
    records->text = malloc(bytes + 1);
    records->entries = calloc(count + 1, sizeof *records->entries);
    if (!records->text || !records->entries) return dnn_no_host_memory();
    const char *path = memcpy(records->text, paths, bytes);
    for (; records->count < (int64_t)count; path += strlen(path) + 1)
        records->entries[records->count++] = (dnn_entry){path, NULL, strlen(path), 0, DNN_SOUND};
    return DNN_OK;
}

dnn_status dnn_records_of_store(dnn_records *records, const char *path, const dnn_store *store) {
    records->store = store;
    records->text = strdup(path);
    return records->text ? store->open(records) : dnn_no_host_memory();
}

void dnn_records_close(dnn_records *records) {
    if (records->handle) records->store->close(records->handle);
    if (records->snapshot) mdb_txn_abort(records->snapshot);
    if (records->env) mdb_env_close(records->env);
    free(records->entries);
    free(records->text);
    *records = (dnn_records){0};
}

static dnn_status read_file(int file, dnn_bytes *contents, void **owned) {
    struct stat facts;
    if (fstat(file, &facts) != 0) return dnn_fail("%m");
    if (!S_ISREG(facts.st_mode)) return dnn_fail("it is not a regular file");
    if (facts.st_size > LARGEST_FILE) return dnn_fail("it is over the limit of 1 GiB for an image");
    size_t size = (size_t)facts.st_size, done = 0;
    uint8_t *data = *owned = malloc(size + 1);
    if (!data) return dnn_no_host_memory();
    while (done < size) {
        ssize_t count = read(file, data + done, size - done);
        if (count == 0) break;
        if (count > 0) done += (size_t)count;
        else if (errno != EINTR) return dnn_fail("%m");
    }
    *contents = (dnn_bytes){data, done};
    return DNN_OK;
}

dnn_status dnn_records_read(const dnn_records *records, int64_t index, dnn_datum *datum,
                            void **owned) {
    const dnn_entry *entry = &records->entries[index];
    *owned = NULL;
    dnn_bytes value = {entry->data, entry->data_bytes};
    if (records->store) DNN_TRY(records->store->get(records->handle, entry, &value, owned));
    if (dnn_records_are_datums(records)) return dnn_datum_parse(value, datum);
    *datum = (dnn_datum){.is_encoded = true};
    int file = open(entry->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not block it
    if (file < 0) return dnn_fail("%m");
    dnn_status status = read_file(file, &datum->data, owned);
    close(file);
    return status;
}

void dnn_records_note_damage(const dnn_records *records, int64_t index) {
    int sound = DNN_SOUND;
    if (atomic_compare_exchange_strong(&records->entries[index].condition, &sound, DNN_DAMAGED))
        ((dnn_records *)records)->unreported++;
}

int64_t dnn_records_next_damaged(dnn_records *records) {
    if (records->unreported <= 0) return -1;
    int64_t index = 0;
    while (records->entries[index].condition != DNN_DAMAGED) index++;
    records->entries[index].condition = DNN_REPORTED;
    records->unreported--;
    return index;
}

void dnn_records_name(const dnn_records *records, int64_t index, char *name, size_t capacity) {
    const dnn_entry *entry = &records->entries[index];
    if (!dnn_records_are_datums(records)) {
        snprintf(name, capacity, "%s", entry->name);
        return;
    }
    char key[1024] = "";
    for (size_t i = 0, used = 0; i < entry->name_bytes && used + sizeof "\\x00" < sizeof key; i++) {
        unsigned char byte = entry->name[i];
        used +=
            iscntrl(byte) ? sprintf(key + used, "\\x%02x", byte) : sprintf(key + used, "%c", byte);
    }
    snprintf(name, capacity, "%s, record \"%s\"", records->text, key);
}

dnn_status dnn_records_blame(const dnn_records *records, int64_t index, dnn_status status) {
    if (status == DNN_OK) return status;
    char name[PATH_MAX];
    dnn_records_name(records, index, name, sizeof name);
    dnn_set_message("%s: %s", name, dnn_message());
    return status;
}
