// A string that grows. A failed allocation is remembered, so that callers check once at the end.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"

typedef struct {
    char *chars;
    size_t length, capacity;
    bool failed;
} dnn_text;

void dnn_text_add(dnn_text *text, const char *format, ...) DNN_PRINTF(2);
void dnn_text_free(dnn_text *text);
