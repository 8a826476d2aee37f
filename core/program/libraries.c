#include "program/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"

// Each is the variable that names a root, if any, and a pattern of folders under it.
static const char *const PLACES[][2] = {
    {"CUDNN_HOME", "/lib*"},
    {"CUDA_HOME", "/lib*"},
    {"CUDA_HOME", "/*/lib"},
    {"VIRTUAL_ENV", "/lib/python3*/site-packages/nvidia/*/lib"},
    {"CONDA_PREFIX", "/lib"},
    {"CONDA_PREFIX", "/lib/python3*/site-packages/nvidia/*/lib"},
    {NULL, "/usr/local/cuda*/lib64"},
    {NULL, "/opt/cuda/lib64"},
    {"HOME", "/.local/lib/python3*/site-packages/nvidia/*/lib"},
};

enum { MOST_MISSING = 8 };

dnn_status dnn_load_driver(void) {
    static const char name[] = "libcuda.so.1", in_wsl[] = "/usr/lib/wsl/lib/libcuda.so.1";
    if (dlopen(name, RTLD_LAZY | RTLD_GLOBAL)) return DNN_OK;
    if (access(in_wsl, F_OK) == 0 && dlopen(in_wsl, RTLD_LAZY | RTLD_GLOBAL)) return DNN_OK;
    const char *why = dlerror(); // starts with the bare name only if there is no such file
    if (strncmp(why, name, strlen(name)) == 0) return dnn_fail("no NVIDIA driver is installed");
    return dnn_fail("the NVIDIA driver does not load (%s); install it again", why);
}

static bool load_match(const char *root, const char *folders, const char *name) {
    char pattern[PATH_MAX];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s%s/%s", root, folders, name);
    bool loaded = glob(pattern, 0, NULL, &found) == 0 && dlopen(found.gl_pathv[0], RTLD_LAZY);
    globfree(&found);
    return loaded;
}

// Once a library is in the process, the loader finds it by name. NVRTC opens its builtins so.
bool dnn_load_from_places(const char *name) {
    for (int i = 0; i < DNN_COUNT(PLACES); i++) {
        const char *root = PLACES[i][0] ? getenv(PLACES[i][0]) : "";
        if (!root || !load_match(root, PLACES[i][1], name)) continue;
        if (strstr(name, "nvrtc")) load_match(root, PLACES[i][1], "libnvrtc-builtins.so.*");
        return true;
    }
    return false;
}

// The loader's message starts with the name of the first library that it missed.
static dnn_status load_with_needs(const char *path, void **out) {
    for (int tries = 0; !(*out = dlopen(path, RTLD_LAZY)); tries++) {
        char missing[NAME_MAX];
        dnn_set_message("%s", dlerror());
        snprintf(missing, sizeof missing, "%.*s", (int)strcspn(dnn_message(), ":"), dnn_message());
        if (tries == MOST_MISSING || strchr(missing, '/') || !dnn_load_from_places(missing))
            return DNN_FAILED;
    }
    return DNN_OK;
}

dnn_status dnn_load_plugin(const char *name, void **out) {
    Dl_info self;
    if (!dladdr(PLACES, &self)) return dnn_fail("cannot locate dnnlua's own library");
    const char *slash = strrchr(self.dli_fname, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - self.dli_fname) : 0,
             self.dli_fname, name);
    *out = NULL;
    return access(path, F_OK) == 0 ? load_with_needs(path, out) : DNN_OK;
}

const void *dnn_optional_plugin(const char *name, const char *title) {
    char file[NAME_MAX], symbol[NAME_MAX];
    snprintf(file, sizeof file, "libdnnlua_%s.so", name);
    snprintf(symbol, sizeof symbol, "dnn_%s_plugin", name);
    void *library;
    if (dnn_load_plugin(file, &library) != DNN_OK) {
        dnn_set_message("%s does not load (%s); install it again", title, dnn_message());
        return NULL;
    }
    const void *plugin = library ? dlsym(library, symbol) : NULL;
    if (!plugin) dnn_set_message("this build has no %s; install its headers, and run make", title);
    return plugin;
}
