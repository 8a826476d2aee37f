// A function that runs on a thread of its own, and may be waited for with a time limit.
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "base/status.h"

typedef struct dnn_task dnn_task;

// It starts zeroed, and must not move.
struct dnn_task {
    void (*work)(dnn_task *task);
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_started, is_over;
};

dnn_status dnn_task_start(dnn_task *task, void (*work)(dnn_task *task));

// Sleeps until the task is over or the time is up, and says whether it is over.
bool dnn_task_wait(dnn_task *task, double seconds);

// Declares the task over, which wakes work that waits, and joins its thread.
void dnn_task_end(dnn_task *task);
