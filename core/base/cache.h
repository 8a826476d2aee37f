// The disk cache of compiled kernels and tuned choices. It never fails: a damaged entry is a
// miss, and an entry that cannot be written is dropped. Processes may fill it at the same time.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint64_t dnn_hash(const void *data, size_t bytes, uint64_t seed);

// $DNNLUA_CACHE, $XDG_CACHE_HOME/dnnlua or ~/.cache/dnnlua. False if none of these is set.
bool dnn_cache_folder(char *path, size_t capacity);

// Returns the entry, for the caller to free, or NULL.
void *dnn_cache_read(const char *key, size_t *bytes);
void dnn_cache_write(const char *key, const void *data, size_t bytes);
