// How C reports failure: a status to return, and a message kept for the calling thread.
#pragma once

typedef enum { DNN_OK, DNN_FAILED, DNN_NO_MEMORY } dnn_status;

#define DNN_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Sets this thread's message. The arguments may include dnn_message(), to add context to it.
void dnn_set_message(const char *format, ...) DNN_PRINTF(1);
const char *dnn_message(void);

#define dnn_fail(...) (dnn_set_message(__VA_ARGS__), DNN_FAILED)
#define dnn_no_memory(...) (dnn_set_message(__VA_ARGS__), DNN_NO_MEMORY)
#define dnn_no_host_memory() dnn_no_memory("out of host memory")

#define DNN_TRY(call) \
    do { \
        dnn_status try_status = (call); \
        if (try_status != DNN_OK) return try_status; \
    } while (0)
