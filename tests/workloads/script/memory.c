// Named GPU allocations. A name may be used again: `free` takes the newest that has it.
#include "script/gpu.h"

typedef struct Allocation {
    const char *name;
    Block block; // its address is NULL if the call failed or a reset freed it
    Kind kind;
    Library *library;
    int device;
    struct Allocation *older;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *newest;

void forget_parent_memory(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    newest = NULL;
}

// As llama.cpp does: the handle is released at once, and only the mapping keeps the memory.
static int map_virtual(const Driver *cu, Block *block) {
    AllocationProperties properties = {.type = 1, .location = {LOCATION_DEVICE, block->place}};
    Handle handle;
    int result = cu->cuMemCreate(&handle, block->bytes, &properties, 0);
    if (result == SUCCESS) {
        ATTEMPT(cu->cuMemAddressReserve(&block->address, block->bytes, 0, NULL, 0));
        ATTEMPT(cu->cuMemMap(block->address, block->bytes, 0, handle, 0));
        ATTEMPT(cu->cuMemRelease(handle));
    }
    return result;
}

static int call_allocator(const Driver *cu, Kind kind, Block *block) {
    Pool pool = NULL;
    switch (kind) {
    case PLAIN:
        return cu->cuMemAlloc_v2(&block->address, block->bytes);
    case MANAGED:
        return cu->cuMemAllocManaged(&block->address, block->bytes, 1);
    case PITCHED: // one row, so the pitch is the size
        return cu->cuMemAllocPitch_v2(&block->address, &block->bytes, block->bytes, 1, 4);
    case ASYNC:
        return cu->cuMemAllocAsync(&block->address, block->bytes, NULL);
    case POOL:
        ATTEMPT(cu->cuDeviceGetDefaultMemPool(&pool, block->place));
        return cu->cuMemAllocFromPoolAsync(&block->address, block->bytes, pool, NULL);
    case VIRTUAL:
        return map_virtual(cu, block);
    case HOST_PINNED:
        return cu->cuMemHostAlloc(&block->address, block->bytes, 0);
    case REGISTERED:
        block->address = zeroed(block->bytes);
        return cu->cuMemHostRegister_v2(block->address, block->bytes, 0);
    }
    abort();
}

static void call_free(const Driver *cu, Kind kind, Block block) {
    if (kind == ASYNC || kind == POOL) {
        ATTEMPT(cu->cuMemFreeAsync(block.address, NULL));
    } else if (kind == VIRTUAL) {
        ATTEMPT(cu->cuMemUnmap(block.address, block.bytes));
        ATTEMPT(cu->cuMemAddressFree(block.address, block.bytes));
    } else if (kind == HOST_PINNED) {
        ATTEMPT(cu->cuMemFreeHost(block.address));
    } else if (kind == REGISTERED) {
        ATTEMPT(cu->cuMemHostUnregister(block.address));
        free(block.address);
    } else {
        ATTEMPT(cu->cuMemFree_v2(block.address));
    }
}

void allocate_named(Runner *runner, const Step *step) {
    Library *library = enter_gpu(runner);
    Kind kind = step->operands[2].number;
    int device = runner->settings.device;
    bool on_host = kind == HOST_PINNED || kind == REGISTERED;
    Block block = {.bytes = step->operands[1].number, .place = on_host ? PINNED : device};
    int result = call_allocator(&library->cu, kind, &block);
    if (result == SUCCESS) {
        tally_allocation(block);
    } else {
        tally_failure(block, result);
        block.address = NULL;
    }
    Allocation *allocation = zeroed(sizeof *allocation);
    HOLD(&lock);
    *allocation = (Allocation){step->operands[0].text, block, kind, library, device, newest};
    newest = allocation;
}

static Allocation *take_named(const char *name) {
    HOLD(&lock);
    Allocation **link = &newest;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->older;
    Allocation *allocation = *link;
    if (!allocation)
        errx(2, "free: nothing is allocated as '%s'", name);
    *link = allocation->older;
    return allocation;
}

void free_named(Runner *runner, const Step *step) {
    enter_gpu(runner);
    Allocation *allocation = take_named(step->operands[0].text);
    if (allocation->block.address) {
        tally_free(allocation->block);
        call_free(&allocation->library->cu, allocation->kind, allocation->block);
    }
    free(allocation);
}

void reset_context(Runner *runner, const Step *step UNUSED) {
    Library *library = enter_gpu(runner);
    int device = runner->settings.device;
    HOLD(&lock);
    for (Allocation *each = newest; each; each = each->older) {
        bool survives = each->kind == ASYNC || each->kind == POOL || each->kind == VIRTUAL;
        if (each->block.address && each->library == library && each->device == device &&
            !survives) {
            tally_free(each->block);
            each->block.address = NULL;
        }
    }
    ATTEMPT(library->cu.cuDevicePrimaryCtxReset_v2(device));
}
