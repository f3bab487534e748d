// Virtual memory management, where memory lives until it is both released and unmapped.
#include "known/known.h"

static const size_t GRANULE = VIRTUAL_GRANULARITY;

Block create_physical(Location location, size_t bytes) {
    enum { TYPE_PINNED = 1, SHARE_BY_DESCRIPTOR = 1 };
    AllocationProperties properties = {
        .type = TYPE_PINNED, .handle_types = SHARE_BY_DESCRIPTOR, .location = location};
    Block block = {.bytes = bytes, .place = location.type == LOCATION_DEVICE ? location.id : PINNED};
    CHECK(api.create(&block.address, bytes, &properties, 0));
    tally_allocation(block);
    return block;
}

static Location on(int device) { return (Location){LOCATION_DEVICE, device}; }

static char *reserve(size_t bytes) {
    void *start;
    CHECK(api.reserve(&start, bytes, 0, NULL, 0));
    return start;
}

static Block create_mapped(char *start, Location location, size_t bytes) {
    Block block = create_physical(location, bytes);
    CHECK(api.map(start, bytes, 0, block.address, 0));
    return block;
}

static void release_before_unmap(char *start, Location location) {
    Block block = create_mapped(start, location, GRANULE);
    CHECK(api.release(block.address));
    tally_free(block);
    CHECK(api.unmap(start, GRANULE));
}

static void unmap_before_release(char *start, Location location) {
    Block block = create_mapped(start, location, GRANULE);
    CHECK(api.unmap(start, GRANULE));
    tally_free(block);
    CHECK(api.release(block.address));
}

// As llama.cpp's pool does.
static void unmap_several_at_once(char *start, Location location) {
    size_t mapped = 0;
    Block blocks[3];
    for (size_t i = 0; i < LENGTH(blocks); i++) {
        blocks[i] = create_mapped(start + mapped, location, (1 + i % 2) * GRANULE);
        CHECK(api.release(blocks[i].address));
        mapped += blocks[i].bytes;
    }
    for (size_t i = 0; i < LENGTH(blocks); i++)
        tally_free(blocks[i]);
    CHECK(api.unmap(start, mapped));
}

// Leaves the memory alive only through a retained handle, which is the block's address.
static Block hold_by_retained_handle(char *start, Location location) {
    Block block = create_mapped(start, location, GRANULE);
    CHECK(api.release(block.address));
    CHECK(api.retain(&block.address, start));
    CHECK(api.unmap(start, GRANULE));
    return block;
}

void exercise_virtual_memory(Worker *worker) {
    size_t span = 4 * GRANULE;
    char *start = reserve(span);
    release_before_unmap(start, on(worker->device));
    release_before_unmap(start, (Location){LOCATION_HOST, 0});
    unmap_before_release(start, on(worker->other_device));
    unmap_before_release(start, (Location){LOCATION_HOST_NUMA, 0});
    unmap_several_at_once(start, on(worker->device));
    Block retained = hold_by_retained_handle(start, on(worker->device));
    tally_free(retained);
    CHECK(api.release(retained.address));
    CHECK(api.unreserve(start, span));
}

void keep_mapped_but_released(int device) {
    CHECK(api.release(create_mapped(reserve(GRANULE), on(device), GRANULE).address));
}

// An observer that frees any of these too early gets the live bytes wrong.
void keep_virtual_memory(Worker *worker) {
    keep_mapped_but_released(worker->other_device);

    char *start = reserve(2 * GRANULE);
    create_mapped(start, on(worker->device), 2 * GRANULE);
    CHECK(api.unmap(start, 2 * GRANULE));

    hold_by_retained_handle(start, on(worker->device));

    Block mapped_twice = create_mapped(start, on(worker->device), GRANULE);
    CHECK(api.map(start + GRANULE, GRANULE, 0, mapped_twice.address, 0));
    CHECK(api.release(mapped_twice.address));
    CHECK(api.unmap(start, GRANULE));

    create_physical((Location){LOCATION_HOST_NUMA, 0}, GRANULE);
}
