#include "program/ranks.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/threads.h"
#include "base/watchdog.h"
#include "program/libraries.h"

const dnn_mpi *dnn_world;

// Ranks that the launcher has not given cores of their own take equal shares of the machine.
static void share_cores(int local_count) {
    cpu_set_t allowed;
    char threads[16];
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    if (CPU_COUNT(&allowed) < sysconf(_SC_NPROCESSORS_ONLN)) return;
    snprintf(threads, sizeof threads, "%d", (int)dnn_max(dnn_thread_count() / local_count, 1));
    setenv("OMP_NUM_THREADS", threads, 0);
}

dnn_status dnn_ranks_start(double timeout, dnn_ranks *out) {
    void *library;
    if (dnn_load_plugin("libdnnlua_mpi.so", &library) != DNN_OK)
        return dnn_fail("MPI does not load (%s); install Open MPI", dnn_message());
    const dnn_mpi *mpi = library ? dlsym(library, "dnn_mpi_plugin") : NULL;
    if (!mpi) return dnn_fail("this build has no MPI; install Open MPI's headers, and run make");
    DNN_TRY(mpi->start(out));
    DNN_TRY(dnn_watchdog_start(out->rank, timeout));
    setenv("DNNLUA_RANKS", "0", 1); // a program that a rank starts is no rank itself
    share_cores(out->local_count);
    dnn_world = mpi;
    return DNN_OK;
}
