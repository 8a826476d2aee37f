// An entry is a file named by the hash of its key. It holds a checksum and then the data. The
// checksum covers the key too, so two keys with one name cannot be confused.
#include "base/cache.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_ENTRY = 1 << 28 };

uint64_t dnn_hash(const void *data, size_t bytes, uint64_t seed) {
    uint64_t hash = seed ^ 0xcbf29ce484222325u;
    for (size_t i = 0; i < bytes; i++) {
        hash = (hash ^ ((const uint8_t *)data)[i]) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    return hash;
}

bool dnn_cache_folder(char *path, size_t capacity) {
    static const char *const places[][2] = {
        {"DNNLUA_CACHE", ""}, {"XDG_CACHE_HOME", "/dnnlua"}, {"HOME", "/.cache/dnnlua"}};
    for (size_t i = 0; i < sizeof places / sizeof places[0]; i++) {
        const char *root = getenv(places[i][0]);
        if (root && *root)
            return (size_t)snprintf(path, capacity, "%s%s", root, places[i][1]) < capacity;
    }
    return false;
}

static bool entry_path(const char *key, char path[PATH_MAX]) {
    if (!dnn_cache_folder(path, PATH_MAX - 64)) return false;
    snprintf(path + strlen(path), 64, "/kernels/%016" PRIx64, dnn_hash(key, strlen(key), 0));
    return true;
}

static uint64_t checksum(const char *key, const void *data, size_t bytes) {
    return dnn_hash(data, bytes, dnn_hash(key, strlen(key), 1));
}

static void *read_entry(FILE *file, const char *key, size_t *bytes) {
    struct stat status;
    uint64_t expected;
    if (fstat(fileno(file), &status) != 0 || status.st_size > LARGEST_ENTRY) return NULL;
    if (fread(&expected, sizeof expected, 1, file) != 1) return NULL;
    *bytes = (size_t)status.st_size - sizeof expected;
    void *data = malloc(*bytes + 1);
    if (data && fread(data, 1, *bytes, file) == *bytes && checksum(key, data, *bytes) == expected)
        return data;
    free(data);
    return NULL;
}

void *dnn_cache_read(const char *key, size_t *bytes) {
    char path[PATH_MAX];
    struct stat status; // opening a pipe would wait for ever
    bool is_file = entry_path(key, path) && stat(path, &status) == 0 && S_ISREG(status.st_mode);
    FILE *file = is_file ? fopen(path, "rbe") : NULL;
    if (!file) return NULL;
    void *data = read_entry(file, key, bytes);
    fclose(file);
    return data;
}

static void make_parents(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0777);
        *slash = '/';
    }
}

void dnn_cache_write(const char *key, const void *data, size_t bytes) {
    char path[PATH_MAX], draft[PATH_MAX + 8];
    if (!entry_path(key, path)) return;
    make_parents(path);
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkstemp(draft);
    if (file < 0) return;
    uint64_t sum = checksum(key, data, bytes);
    bool whole = write(file, &sum, sizeof sum) == (ssize_t)sizeof sum &&
                 write(file, data, bytes) == (ssize_t)bytes;
    if (close(file) != 0 || !whole || rename(draft, path) != 0) unlink(draft);
}
