// Loading a GPU library at run time, simulated or real.
#pragma once

#include "api/driver.h"

#define DEFAULT_DRIVER "libcuda.so.1"

// `name` is a path, or a name for the loader to search for. Ends the program on failure.
void *open_library(const char *name);
// A function that this driver is too old to have is NULL.
Driver open_driver(const char *name);
