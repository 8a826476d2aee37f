#include "base/task.h"

#include <math.h>
#include <time.h>

#include "base/clock.h"
#include "base/threads.h"

static const double LONGEST_WAIT = 1e9;

static void declare_over(dnn_task *task) {
    pthread_mutex_lock(&task->lock);
    task->is_over = true;
    pthread_cond_broadcast(&task->changed);
    pthread_mutex_unlock(&task->lock);
}

static void *run(void *argument) {
    dnn_task *task = argument;
    task->work(task);
    declare_over(task);
    return NULL;
}

dnn_status dnn_task_start(dnn_task *task, void (*work)(dnn_task *task)) {
    pthread_condattr_t steady;
    pthread_condattr_init(&steady);
    pthread_condattr_setclock(&steady, CLOCK_MONOTONIC);
    pthread_cond_init(&task->changed, &steady);
    pthread_condattr_destroy(&steady);
    pthread_mutex_init(&task->lock, NULL);
    task->work = work;
    task->is_started = dnn_thread_start(&task->thread, run, task);
    return task->is_started ? DNN_OK : dnn_fail("cannot start a thread");
}

bool dnn_task_wait(dnn_task *task, double seconds) {
    double whole, part = modf(dnn_clock() + fmin(fmax(seconds, 0), LONGEST_WAIT), &whole);
    struct timespec deadline = {(time_t)whole, (long)(part * 1e9)};
    pthread_mutex_lock(&task->lock);
    while (!task->is_over && pthread_cond_timedwait(&task->changed, &task->lock, &deadline) == 0) {
    }
    bool is_over = task->is_over;
    pthread_mutex_unlock(&task->lock);
    return is_over;
}

void dnn_task_end(dnn_task *task) {
    if (!task->is_started) return;
    declare_over(task);
    pthread_join(task->thread, NULL);
    task->is_started = false;
}
