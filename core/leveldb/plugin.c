// The plug-in that links LevelDB's library.
//
// The library cannot open a database for reading alone: it locks the folder, and rewrites files in
// it. So it is given a temporary folder of links to the database's files, which it only reads or
// unlinks. The database then stays as it is, and may be read-only, or read by several jobs.
#include <dirent.h>
#include <fcntl.h>
#include <leveldb/c.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "records/records.h"

enum { OPEN_FILES = 100 }; // as in Caffe

typedef struct {
    char folder[PATH_MAX];
    leveldb_options_t *options;
    leveldb_readoptions_t *reading;
    leveldb_t *database;
    char *keys; // back to back
} store;

// A message names files by the temporary folder, which would only confuse.
static dnn_status check(const store *opened, char *error) {
    if (!error) return DNN_OK;
    size_t length = strlen(opened->folder) + 1;
    for (char *at; (at = strstr(error, opened->folder)) && at[length - 1] == '/';)
        memmove(at, at + length, strlen(at + length) + 1);
    dnn_set_message("%s", error);
    leveldb_free(error);
    return DNN_FAILED;
}

// Gives the name of a file's link, or false if it gets none. The library must never write to a name
// that is a link, and it takes the numbers of files that a killed writer has left over. So tables
// get the old ending, which it only reads, and no manifest but the current one is linked. Its new
// logs are numbered after all that there are.
static bool name_link(const char *name, const char *manifest, char link[NAME_MAX + 1]) {
    size_t digits = strspn(name, "0123456789");
    const char *ending = digits > 0 ? name + digits : "";
    if (strcmp(ending, ".ldb") == 0 || strcmp(ending, ".sst") == 0)
        return snprintf(link, NAME_MAX + 1, "%.*s.sst", (int)digits, name) > 0;
    snprintf(link, NAME_MAX + 1, "%s", name);
    if (strcmp(name, "CURRENT") == 0 || strcmp(ending, ".log") == 0) return true;
    return strncmp(name, "MANIFEST-", strlen("MANIFEST-")) == 0 && strcmp(name, manifest) == 0;
}

// The name stays empty if CURRENT cannot be read, which the library then reports.
static void read_current(int folder, char manifest[NAME_MAX + 1]) {
    int file = openat(folder, "CURRENT", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return;
    if (read(file, manifest, NAME_MAX) > 0) manifest[strcspn(manifest, "\n")] = '\0';
    close(file);
}

// The library's own programs hold this lock, and may write while they do.
static bool is_in_use(int folder) {
    struct flock lock = {.l_type = F_RDLCK};
    int file = openat(folder, "LOCK", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    bool is_locked = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    close(file);
    return is_locked;
}

static dnn_status link_file(const store *opened, const char *source, const char *name,
                            const char *link) {
    char from[2 * PATH_MAX], to[2 * PATH_MAX];
    snprintf(from, sizeof from, "%s/%s", source, name);
    snprintf(to, sizeof to, "%s/%s", opened->folder, link);
    return symlink(from, to) == 0 ? DNN_OK : dnn_fail("cannot make %s: %m", to);
}

static dnn_status link_files(store *opened, const char *path) {
    char source[PATH_MAX], folder[PATH_MAX];
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/dnnlua-XXXXXX", temporary ? temporary : P_tmpdir);
    if (!mkdtemp(folder)) return dnn_fail("cannot make %s: %m", folder);
    if (!realpath(folder, opened->folder) || !realpath(path, source)) return dnn_fail("%m");
    DIR *listing = opendir(source);
    if (!listing) return dnn_fail("%m");
    char manifest[NAME_MAX + 1] = "", link[NAME_MAX + 1];
    read_current(dirfd(listing), manifest);
    dnn_status status = DNN_OK;
    if (is_in_use(dirfd(listing))) status = dnn_fail("another program has it open; end that first");
    for (const struct dirent *file; status == DNN_OK && (file = readdir(listing));)
        if (name_link(file->d_name, manifest, link))
            status = link_file(opened, source, file->d_name, link);
    closedir(listing);
    return status;
}

static dnn_status walk(dnn_records *records, leveldb_iterator_t *cursor, FILE *keys) {
    size_t room = 0, key_bytes, value_bytes;
    for (leveldb_iter_seek_to_first(cursor); leveldb_iter_valid(cursor);
         leveldb_iter_next(cursor)) {
        if ((size_t)records->count == room) {
            room = 2 * room + 1024;
            dnn_entry *entries = realloc(records->entries, room * sizeof *entries);
            if (!entries) return dnn_no_host_memory();
            records->entries = entries;
        }
        const char *key = leveldb_iter_key(cursor, &key_bytes);
        leveldb_iter_value(cursor, &value_bytes);
        if (fwrite(key, 1, key_bytes, keys) != key_bytes) return dnn_no_host_memory();
        records->entries[records->count++] =
            (dnn_entry){.name_bytes = key_bytes, .data_bytes = value_bytes};
    }
    char *error = NULL;
    leveldb_iter_get_error(cursor, &error);
    DNN_TRY(check(records->handle, error));
    return records->count > 0 ? DNN_OK : dnn_fail("the database is empty");
}

static dnn_status make_index(dnn_records *records, store *opened) {
    size_t bytes;
    FILE *keys = open_memstream(&opened->keys, &bytes);
    if (!keys) return dnn_no_host_memory();
    leveldb_iterator_t *cursor = leveldb_create_iterator(opened->database, opened->reading);
    dnn_status status = walk(records, cursor, keys);
    leveldb_iter_destroy(cursor);
    if (fclose(keys) != 0) return dnn_no_host_memory();
    DNN_TRY(status);
    const char *key = opened->keys;
    for (int64_t i = 0; i < records->count; key += records->entries[i++].name_bytes)
        records->entries[i].name = key;
    return DNN_OK;
}

static dnn_status open_store(dnn_records *records) {
    store *opened = records->handle = calloc(1, sizeof *opened);
    if (!opened) return dnn_no_host_memory();
    opened->options = leveldb_options_create();
    leveldb_options_set_max_open_files(opened->options, OPEN_FILES);
    leveldb_options_set_paranoid_checks(opened->options, true); // or it skips what is damaged
    opened->reading = leveldb_readoptions_create();
    leveldb_readoptions_set_verify_checksums(opened->reading, true);
    leveldb_readoptions_set_fill_cache(opened->reading, false);
    DNN_TRY(link_files(opened, records->text));
    char *error = NULL;
    opened->database = leveldb_open(opened->options, opened->folder, &error);
    DNN_TRY(check(opened, error));
    return make_index(records, opened);
}

static dnn_status get(void *handle, const dnn_entry *entry, dnn_bytes *value, void **owned) {
    const store *opened = handle;
    char *error = NULL;
    value->data = *owned = leveldb_get(opened->database, opened->reading, entry->name,
                                       entry->name_bytes, &value->count, &error);
    return check(opened, error);
}

static void close_store(void *handle) {
    store *opened = handle;
    char *error = NULL;
    if (opened->database) leveldb_close(opened->database);
    if (opened->folder[0]) leveldb_destroy_db(opened->options, opened->folder, &error);
    leveldb_free(error);
    leveldb_readoptions_destroy(opened->reading);
    leveldb_options_destroy(opened->options);
    free(opened->keys);
    free(opened);
}

const dnn_store dnn_leveldb_plugin = {open_store, get, close_store};
