// Initialisation, and the ordinals that a process sees.
#include "driver/internal.h"

enum { CUDA_VERSION = 13020 };

atomic_bool driver_initialized;
static int visible[MAX_DEVICES];
static int visible_count;
// Those that the process may open. CUDA numbers them from 0.
static int granted[MAX_DEVICES];
static int granted_count;

// `text` is an index, or enough of a UUID to be unique.
static int parse_device(const char *text, size_t length) {
    int count = machine->device_count;
    char *end;
    long index = strtol(text, &end, 10);
    if (end != text)
        return index >= 0 && index < granted_count ? granted[index] : -1;
    int found = -1, matches = 0;
    for (int device = 0; device < count; device++) {
        char uuid[UUID_SIZE];
        device_uuid(device, uuid);
        if (strncmp(uuid, text, length) == 0) {
            found = device;
            matches++;
        }
    }
    return matches == 1 ? found : -1;
}

// As in CUDA, the list ends at the first entry that names no device.
static void parse_visible(const char *list) {
    while (*list && visible_count < MAX_DEVICES) {
        size_t length = strcspn(list, ",");
        int device = parse_device(list, length);
        if (device < 0)
            break;
        visible[visible_count++] = device;
        list += length + (list[length] == ',');
    }
}

static void initialize(void) {
    sleep_us(1000 * env_number("SIMGPU_INIT_MS", 0));
    machine_open();
    uint64_t mask = env_number("SIMGPU_GRANTED", UINT64_MAX);
    for (int device = 0; device < (int)machine->device_count; device++)
        if (mask >> device & 1)
            granted[granted_count++] = device;
    const char *list = visible_devices();
    if (list)
        parse_visible(list);
    else
        for (; visible_count < granted_count; visible_count++)
            visible[visible_count] = granted[visible_count];
    driver_initialized = visible_count > 0;
}

int drv_init(unsigned flags UNUSED) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize);
    return driver_initialized ? SUCCESS : NO_DEVICE;
}

int drv_version(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}

int device_of_ordinal(int ordinal) {
    return ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : -1;
}

int drv_device_count(int *count) {
    *count = visible_count;
    return SUCCESS;
}

int drv_device(int *device, int ordinal) {
    if (device_of_ordinal(ordinal) < 0)
        return INVALID_DEVICE;
    *device = ordinal;
    return SUCCESS;
}

// The bytes that device_uuid spells.
int drv_device_uuid(Uuid *uuid, int ordinal) {
    int device = device_of_ordinal(ordinal);
    if (device < 0)
        return INVALID_DEVICE;
    *uuid = (Uuid){.bytes[15] = device};
    return SUCCESS;
}
