// Reaches the driver as the real runtime does: libcuda is loaded at the first call that needs it.
#include <dlfcn.h>

#include "runtime/internal.h"

Driver driver;

bool find_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return false;
#define RESOLVE(symbol, ...) driver.symbol = dlsym(library, #symbol);
    DRIVER_API(RESOLVE)
    return true;
}
