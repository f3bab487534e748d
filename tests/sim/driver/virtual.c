// Virtual memory management. Memory lives while a handle or a mapping refers to it.
#include "core/table.h"
#include "driver/internal.h"

enum { ON_HOST = -1 };

// A handle is the address of one of these, so handle values get reused as addresses do.
typedef struct Physical {
    Entry entry;
    size_t bytes;
    int device;
    int handles, other_references;
    struct Physical *imported_from;
} Physical;

typedef struct {
    Entry entry;
    size_t bytes;
    Physical *physical;
} Mapping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table physicals, mappings;
// A real export gives a file descriptor. This one gives a number, good for one import in the same
// process while the memory lives.
static Handle exported[256];
static unsigned export_count;

// A child does not own its parent's memory.
static void forget_memory(void) { physicals = mappings = (Table){0}; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_memory);
}

static bool whole_granules(size_t bytes) { return bytes && bytes % VIRTUAL_GRANULARITY == 0; }

static Handle new_handle(Physical details) {
    Physical *physical = zeroed(sizeof *physical);
    *physical = details;
    physical->entry.key = physical;
    physical->handles = 1;
    table_insert(&physicals, &physical->entry);
    return physical;
}

static Physical *find_unreleased(Handle handle) {
    Physical *physical = table_find(&physicals, handle);
    return physical && physical->handles ? physical : NULL;
}

static void free_if_unused(Physical *physical) {
    if (physical->handles || physical->other_references)
        return;
    if (physical->imported_from) {
        physical->imported_from->other_references--;
        free_if_unused(physical->imported_from);
    } else if (physical->device != ON_HOST) {
        return_memory(physical->device, physical->bytes);
    }
    table_remove(&physicals, &physical->entry);
    free(physical);
}

int drv_reserve(void **result, size_t bytes, size_t alignment UNUSED, void *hint UNUSED,
                uint64_t flags UNUSED) {
    if (!whole_granules(bytes))
        return INVALID_VALUE;
    *result = take_addresses(bytes);
    return *result ? SUCCESS : OUT_OF_MEMORY;
}

int drv_unreserve(void *start, size_t bytes) {
    if (!is_device_address(start) || !whole_granules(bytes))
        return INVALID_VALUE;
    return_addresses(start, bytes);
    return SUCCESS;
}

int drv_create(Handle *result, size_t bytes, const AllocationProperties *properties,
               uint64_t flags UNUSED) {
    if (!properties || !whole_granules(bytes))
        return INVALID_VALUE;
    int device = ON_HOST;
    if (properties->location.type == LOCATION_DEVICE) {
        device = device_of_ordinal(properties->location.id);
        if (device < 0)
            return INVALID_DEVICE;
        if (!take_memory(device, bytes))
            return OUT_OF_MEMORY;
    }
    HOLD(&lock);
    *result = new_handle((Physical){.bytes = bytes, .device = device});
    return SUCCESS;
}

int drv_map(void *start, size_t bytes, size_t offset, Handle handle, uint64_t flags UNUSED) {
    HOLD(&lock);
    Physical *physical = find_unreleased(handle);
    if (!physical || offset != 0 || !whole_granules(bytes) || bytes > physical->bytes ||
        !is_device_address(start) || table_find(&mappings, start))
        return INVALID_VALUE;
    Mapping *mapping = zeroed(sizeof *mapping);
    *mapping = (Mapping){.entry.key = start, .bytes = bytes, .physical = physical};
    table_insert(&mappings, &mapping->entry);
    physical->other_references++;
    return SUCCESS;
}

static bool covers_whole_mappings(char *start, size_t bytes) {
    size_t covered = 0;
    for (Mapping *mapping; covered < bytes && (mapping = table_find(&mappings, start + covered));)
        covered += mapping->bytes;
    return bytes && covered == bytes;
}

int drv_unmap(void *start, size_t bytes) {
    HOLD(&lock);
    if (!covers_whole_mappings(start, bytes))
        return INVALID_VALUE;
    for (size_t done = 0; done < bytes;) {
        Mapping *mapping = table_find(&mappings, (char *)start + done);
        done += mapping->bytes;
        table_remove(&mappings, &mapping->entry);
        mapping->physical->other_references--;
        free_if_unused(mapping->physical);
        free(mapping);
    }
    return SUCCESS;
}

int drv_release(Handle handle) {
    HOLD(&lock);
    Physical *physical = find_unreleased(handle);
    if (!physical)
        return INVALID_VALUE;
    physical->handles--;
    free_if_unused(physical);
    return SUCCESS;
}

int drv_retain(Handle *result, void *mapping_start) {
    HOLD(&lock);
    Mapping *mapping = table_find(&mappings, mapping_start);
    if (!mapping)
        return INVALID_VALUE;
    mapping->physical->handles++;
    *result = mapping->physical;
    return SUCCESS;
}

int drv_export(void *descriptor, Handle handle, int type UNUSED, uint64_t flags UNUSED) {
    HOLD(&lock);
    if (!find_unreleased(handle))
        return INVALID_VALUE;
    int number = export_count++ % LENGTH(exported);
    exported[number] = handle;
    *(int *)descriptor = number;
    return SUCCESS;
}

int drv_import(Handle *result, void *descriptor, int type UNUSED) {
    HOLD(&lock);
    uintptr_t number = (uintptr_t)descriptor;
    Physical *source = number < LENGTH(exported) ? table_find(&physicals, exported[number]) : NULL;
    if (!source)
        return INVALID_VALUE;
    exported[number] = NULL;
    source->other_references++;
    *result = new_handle((Physical){.bytes = source->bytes, .imported_from = source});
    return SUCCESS;
}
