// A private copy of the driver, which exports nothing and so offers nothing to probe.
#include "runtime/internal.h"

#define BIND(symbol, needs, implementation, ...) .symbol = implementation,
Driver driver = {DRIVER_API(BIND)};

bool find_driver(void) { return true; }
