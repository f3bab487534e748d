// The driver as a static runtime or cuBLAS reaches it: one dlsym, then cuGetProcAddress.
#include <dlfcn.h>

#include "known/known.h"

// Older than every later form, so that it selects the first.
enum { OLDEST_VERSION = 10010 };

static __typeof__(cuGetProcAddress_v2) *get_address;

static void *look_up(const char *symbol, Needs needs) {
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)base_name_length(symbol), symbol);
    int version = preferred_since(symbol) ? preferred_since(symbol) : OLDEST_VERSION;
    void *address;
    CHECK(get_address(name, &address, version, needs == PER_THREAD ? LOOKUP_PER_THREAD : 0, NULL));
    return address;
}

void bind_driver(Driver *driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library || !(get_address = dlsym(library, "cuGetProcAddress_v2")))
        errx(1, "%s", dlerror());
#define BIND(symbol, needs, ...) driver->symbol = look_up(#symbol, needs);
    DRIVER_API(BIND)
}
