// NVML over the simulated machine. No probe goes on these exports, so they are plain C functions.
#pragma once

#include <stdio.h>
#include <string.h>

#include "api/nvml.h"
#include "core/machine.h"
#include "core/util.h"
#include "nvml/conf.h"
#include "nvml/readings.h"

enum { MAX_INSTANCES = 7 };

// What a handle points to.
struct Gpu {
    int device;
    unsigned instance; // a MIG instance's id, from 1; or 0 for the whole device
};

// Each library's exports say which driver it is.
typedef struct {
    const char *driver_version;
    int cuda_version;
    unsigned last_field;
} Release;
extern const Release RELEASE;

// calls.c. Every export starts with one of these, which reloads nvml.conf and obeys it.
#define ENTER() TRY(enter(__func__, ANY_DEVICE))
#define ENTER_GPU(gpu) TRY(enter_gpu(__func__, gpu))
// For what a MIG instance cannot be asked.
#define ENTER_WHOLE(gpu) \
    ENTER_GPU(gpu); \
    TRY((gpu)->instance ? NVML_NOT_SUPPORTED : SUCCESS)
int enter(const char *symbol, int device);
int enter_gpu(const char *symbol, const Gpu *gpu);
int copy_text(char *buffer, unsigned size, const char *text);

// devices.c
Gpu *gpu_handle(int device, unsigned instance);
// 0 when MIG is off.
unsigned mig_instances(const Gpu *gpu);
// On a MIG device, all work and memory are on the first instance.
static inline bool holds_work(const Gpu *gpu) { return gpu->instance <= 1; }

// readings.c
uint64_t reading_or(const Gpu *gpu, Reading which, uint64_t fallback);
double reading_at(const Gpu *gpu, Reading which, double busy_share);
uint64_t reading(const Gpu *gpu, Reading which);
uint64_t energy_mj(const Gpu *gpu);
uint64_t throttle_reasons(const Gpu *gpu);
uint64_t sm_clock_mhz(const Gpu *gpu);
uint64_t ecc_errors(const Gpu *gpu, bool uncorrected);
// One NVLink's part of a count, for a link that exists.
uint64_t link_share(const Gpu *gpu, unsigned link, uint64_t total);
#define TRAFFIC(gpu, counter) \
    reading_or(gpu, READING_##counter, machine->devices[(gpu)->device].counter)

// processes.c
MemoryV2 memory_of(const Gpu *gpu);
int list_processes(const Gpu *gpu, unsigned *count, ProcessInfo *processes);
// Defines an export for graphics or MPS clients, of which there are none.
#define EMPTY_PROCESS_LIST(symbol) \
    PUBLIC int symbol(Gpu *gpu, unsigned *count, void *processes UNUSED) { \
        ENTER_GPU(gpu); \
        *count = 0; \
        return SUCCESS; \
    }
