// Loads NVIDIA's libraries, from their usual places if the system's loader does not know them.
#pragma once

#include <stdbool.h>

#include "base/status.h"

// Puts the driver's functions among the global symbols.
dnn_status dnn_load_driver(void);

// Looks for a library in those places alone. If it is found, `dlopen` then knows it by name.
bool dnn_load_from_places(const char *name);

// Loads a plug-in that lies next to dnnlua's own library. Sets `out` to NULL if none was built.
dnn_status dnn_load_plugin(const char *name, void **out);

// What libdnnlua_NAME.so exports as dnn_NAME_plugin. Without it, this gives NULL and sets a message
// that asks for the library of that title.
const void *dnn_optional_plugin(const char *name, const char *title);
