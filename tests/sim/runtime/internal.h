// The CUDA runtime and HIP, as one layer over a table of driver functions.
#pragma once

#include "api/runtime.h"
#include "driver/internal.h"

CUDART_API(DECLARE_IMPLEMENTATION)
HIP_API(DECLARE_IMPLEMENTATION)

// Each library links one of driver_loaded.c and driver_built_in.c.
extern Driver driver;
bool find_driver(void);

// devices.c
int runtime_enter(Needs needs);
// Retains it on first use.
int primary_context(int ordinal, Context *result);

// A per-thread twin calls the driver's per-thread twin.
extern _Thread_local bool in_per_thread_call;
#define PTSZ(symbol) (in_per_thread_call ? driver.symbol##_ptsz : driver.symbol)
#define PTDS(symbol) (in_per_thread_call ? driver.symbol##_ptds : driver.symbol)
