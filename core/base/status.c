#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[4096];

void dnn_set_message(const char *format, ...) {
    char draft[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(draft, sizeof draft, format, arguments);
    va_end(arguments);
    memcpy(message, draft, strlen(draft) + 1);
}

const char *dnn_message(void) { return message; }
