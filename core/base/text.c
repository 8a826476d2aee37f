#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static bool reserve(dnn_text *text, size_t capacity) {
    if (capacity <= text->capacity) return true;
    char *chars = realloc(text->chars, 2 * capacity);
    if (!chars) return false;
    text->chars = chars;
    text->capacity = 2 * capacity;
    return true;
}

void dnn_text_add(dnn_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    text->failed = text->failed || !reserve(text, text->length + length + 1);
    if (text->failed) return;
    va_start(arguments, format);
    vsnprintf(text->chars + text->length, length + 1, format, arguments);
    va_end(arguments);
    text->length += length;
}

void dnn_text_free(dnn_text *text) {
    free(text->chars);
    *text = (dnn_text){0};
}
