#include "program/devices.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "program/libraries.h"

static dnn_device *opened;
static const dnn_gpu_plugin *plugin;

static dnn_status load_plugin(void) {
    void *library;
    if (plugin) return DNN_OK;
    if (dnn_load_plugin("libdnnlua_cuda.so", &library) != DNN_OK)
        return dnn_fail("the CUDA backend does not load (%s); set CUDA_HOME and CUDNN_HOME, or add "
                        "their libraries to LD_LIBRARY_PATH",
                        dnn_message());
    plugin = library ? dlsym(library, "dnn_cuda_plugin") : NULL;
    if (plugin) return DNN_OK;
    return dnn_fail("this build has no CUDA backend; install the CUDA Toolkit and cuDNN, then run "
                    "make again");
}

// The plug-in does not link to the driver, so that it can compile kernels without one. It finds
// the driver's functions among the global symbols.
static dnn_status load_driver_and_plugin(void) {
    DNN_TRY(dnn_load_driver());
    return load_plugin();
}

dnn_status dnn_gpu_count(int *count) {
    DNN_TRY(load_driver_and_plugin());
    return plugin->count(count);
}

dnn_status dnn_gpu_describe(int index, char *description, size_t capacity) {
    DNN_TRY(load_driver_and_plugin());
    return plugin->describe(index, description, capacity);
}

dnn_status dnn_gpu_check(int index) {
    DNN_TRY(load_driver_and_plugin());
    return plugin->check(index);
}

dnn_status dnn_gpu_read_versions(dnn_gpu_versions *out) {
    DNN_TRY(load_plugin());
    plugin->read_versions(dnn_load_driver() == DNN_OK, out);
    return DNN_OK;
}

static bool has_number(const char *name, const char *prefix, int *number) {
    size_t length = strlen(prefix);
    if (strncmp(name, prefix, length) != 0 || strlen(name) > length + 3) return false;
    char *end;
    *number = (int)strtol(name + length, &end, 10);
    return end > name + length && *end == '\0';
}

static dnn_status create(const char *name, dnn_device **out) {
    int number;
    if (strcmp(name, "cpu") == 0) return dnn_cpu_open(out);
    if (has_number(name, "cuda:", &number)) {
        DNN_TRY(load_driver_and_plugin());
        return plugin->open(number, out);
    }
    if (!has_number(name, "dry:", &number)) return dnn_fail("there is no device \"%s\"", name);
    DNN_TRY(load_plugin());
    return plugin->open_dry(number, out);
}

dnn_status dnn_device_open(const char *name, dnn_device **out) {
    for (*out = opened; *out; *out = (*out)->next)
        if (strcmp((*out)->name, name) == 0) return DNN_OK;
    DNN_TRY(create(name, out));
    snprintf((*out)->name, sizeof(*out)->name, "%s", name);
    (*out)->next = opened;
    opened = *out;
    return DNN_OK;
}
