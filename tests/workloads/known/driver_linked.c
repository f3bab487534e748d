// The driver as a link-time dependency.
#include "known/known.h"

void bind_driver(Driver *driver) {
#define BIND(symbol, ...) driver->symbol = symbol;
    DRIVER_API(BIND)
}
