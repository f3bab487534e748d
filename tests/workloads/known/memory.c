// Allocations that are freed by address.
#include "known/known.h"

static const size_t IMPOSSIBLE_BYTES = 1ull << 50;
// Valid for every allocator that takes flags: "attach global", "portable" or "fine-grained".
static const unsigned FLAGS = 1;

Block allocate(int place, size_t bytes) {
    Block block = {.bytes = bytes, .place = place};
    CHECK((place == PINNED ? api.alloc_host : api.alloc)(&block.address, bytes));
    tally_allocation(block);
    return block;
}

static void free_with(int (*release)(void *), Block block) {
    tally_free(block);
    CHECK(release(block.address));
}

void deallocate(Block block) { free_with(block.place == PINNED ? api.free_host : api.free, block); }

static Block allocate_with_flags(Worker *worker, int place,
                                 int (*alloc)(void **, size_t, unsigned)) {
    Block block = {.bytes = next_size(worker), .place = place};
    CHECK(alloc(&block.address, block.bytes, FLAGS));
    tally_allocation(block);
    return block;
}

static Block allocate_async(Worker *worker, int (*alloc)(void **, size_t, Stream)) {
    Block block = {.bytes = next_size(worker), .place = worker->device};
    CHECK(alloc(&block.address, block.bytes, worker->stream));
    tally_allocation(block);
    return block;
}

static Block allocate_pitched(Worker *worker) {
    Block block = {.place = worker->device};
    size_t pitch;
    CHECK(api.alloc_pitch(&block.address, &pitch, next_size(worker), ROWS));
    block.bytes = pitch * ROWS;
    tally_allocation(block);
    return block;
}

static Block register_host(Worker *worker, void *address) {
    Block block = {address, next_size(worker), PINNED};
    CHECK(api.host_register(address, block.bytes, 0));
    tally_allocation(block);
    return block;
}

void exercise_alloc(Worker *worker, int place, int (*alloc)(void **, size_t),
                    int (*release)(void *)) {
    Block block = {.bytes = next_size(worker), .place = place};
    CHECK(alloc(&block.address, block.bytes));
    tally_allocation(block);
    free_with(release, block);
}

void exercise_alloc_flags(Worker *worker, int place, int (*alloc)(void **, size_t, unsigned),
                          int (*release)(void *)) {
    free_with(release, allocate_with_flags(worker, place, alloc));
}

void exercise_async(Worker *worker, int (*alloc)(void **, size_t, Stream),
                    int (*release)(void *, Stream)) {
    Block block = allocate_async(worker, alloc);
    tally_free(block);
    CHECK(release(block.address, worker->stream));
}

void exercise_pool(Worker *worker, int (*alloc)(void **, size_t, Pool, Stream),
                   int (*release)(void *, Stream)) {
    Block block = {.bytes = next_size(worker), .place = worker->device};
    CHECK(alloc(&block.address, block.bytes, worker->pool, worker->stream));
    tally_allocation(block);
    tally_free(block);
    CHECK(release(block.address, worker->stream));
}

void exercise_common_memory(Worker *worker) {
    exercise_alloc(worker, worker->device, api.alloc, api.free);
    exercise_alloc_flags(worker, worker->device, api.alloc_managed, api.free);
    free_with(api.free, allocate_pitched(worker));
    free_with(api.free, allocate_async(worker, api.alloc_async));
    free_with(api.host_unregister, register_host(worker, worker->pageable));
    CHECK(api.free(NULL));
    size_t free_bytes, total_bytes;
    CHECK(api.memory_info(&free_bytes, &total_bytes));
}

void exercise_failures(Worker *worker) {
    // A failed call leaves its output alone. An observer that reads it anyway finds live memory.
    Block live = allocate(worker->device, next_size(worker));
    Block huge = {live.address, IMPOSSIBLE_BYTES, worker->device};
    EXPECT(OUT_OF_MEMORY, api.alloc(&huge.address, huge.bytes));
    tally_failure(huge, OUT_OF_MEMORY);
    EXPECT(OUT_OF_MEMORY, api.alloc_async(&huge.address, huge.bytes, worker->stream));
    tally_failure(huge, OUT_OF_MEMORY);
    if (api.create) {
        AllocationProperties properties = {.type = 1, .location = {LOCATION_DEVICE, huge.place}};
        EXPECT(OUT_OF_MEMORY, api.create(&huge.address, huge.bytes, &properties, 0));
        tally_failure(huge, OUT_OF_MEMORY);
    }
    huge.place = PINNED;
    EXPECT(OUT_OF_MEMORY, api.alloc_host(&huge.address, huge.bytes));
    tally_failure(huge, OUT_OF_MEMORY);

    EXPECT(INVALID_VALUE, api.free((char *)live.address + 8));
    deallocate(live);
}

void keep_common_memory(Worker *worker) {
    allocate_with_flags(worker, worker->device, api.alloc_managed);
    allocate_pitched(worker);
    allocate_async(worker, api.alloc_async);
    register_host(worker, zeroed(BUFFER_BYTES));
    if (api.has_no_wrong_free)
        return;
    // Each is given to the wrong free, which fails, so both stay live.
    EXPECT(INVALID_VALUE, api.free_host(allocate(worker->device, next_size(worker)).address));
    EXPECT(INVALID_VALUE, api.free(allocate(PINNED, next_size(worker)).address));
}

ContextMemory fill_context(Worker *worker) {
    allocate_async(worker, api.alloc_async);
    if (api.create)
        keep_mapped_but_released(worker->device);
    ContextMemory memory;
    memory.blocks[0] = allocate(worker->device, next_size(worker));
    memory.blocks[1] = allocate_with_flags(worker, worker->device, api.alloc_managed);
    memory.blocks[2] = allocate_pitched(worker);
    memory.blocks[3] = allocate(PINNED, next_size(worker));
    memory.blocks[4] = register_host(worker, worker->pageable);
    return memory;
}

void tally_context_freed(const ContextMemory *memory) {
    for (size_t i = 0; i < LENGTH(memory->blocks); i++)
        tally_free(memory->blocks[i]);
}
