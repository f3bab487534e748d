// NVML's types and numbers, under shorter names.
#pragma once

#include "types.h"

enum {
    NVML_UNINITIALIZED = 1,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_TIMEOUT = 10,
    NVML_GPU_IS_LOST = 15,
    NVML_VERSION_MISMATCH = 25,
};

enum { EVENT_SINGLE_BIT_ECC = 1, EVENT_DOUBLE_BIT_ECC = 2, EVENT_XID = 8 };
enum { VALUE_UINT = 1, VALUE_ULONG_LONG = 3 };

#define NO_INSTANCE UINT32_MAX
#define ALL_LINKS UINT32_MAX
#define STRUCT_VERSION(type, version) (sizeof(type) | (version) << 24)

typedef struct Gpu Gpu;

typedef struct {
    uint64_t total, free, used;
} MemoryV1;

typedef struct {
    unsigned version;
    uint64_t total, reserved, free, used;
} MemoryV2;

typedef struct {
    unsigned pid;
    uint64_t used_bytes;
} ProcessInfoV1;

typedef struct {
    unsigned pid;
    uint64_t used_bytes;
    unsigned gpu_instance, compute_instance;
} ProcessInfo;

typedef struct {
    unsigned pid;
    uint64_t timestamp_us;
    unsigned sm, memory, encoder, decoder;
} ProcessSample;

typedef struct {
    unsigned gpu, memory;
} Utilization;

typedef struct {
    unsigned version, sensor;
    int celsius;
} Temperature;

typedef struct {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

typedef struct {
    unsigned id, scope;
    int64_t timestamp_us, latency_us;
    unsigned type, result;
    uint64_t value;
} FieldValue;

typedef struct {
    Gpu *gpu;
    uint64_t type, data;
    unsigned gpu_instance, compute_instance;
} EventData;

typedef struct {
    unsigned version, supported;
} GpmSupport;

typedef struct {
    unsigned id, result;
    double value;
    const char *short_name, *long_name, *unit;
} GpmMetric;

typedef struct {
    unsigned version, count;
    struct GpmSample *first, *second;
    GpmMetric metrics[];
} GpmRequest;
