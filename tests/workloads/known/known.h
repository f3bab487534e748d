// A known-answer workload is main.c, which sets the order of events, and one file for its API.
#pragma once

#include "api/runtime.h"
#include "common/program.h"
#include "common/tally.h"

enum { BUFFER_BYTES = 256 << 10 };

// One thread's state.
typedef struct {
    int device;       // the current one
    int other_device; // the same, if only one is visible
    Stream stream;
    Event event;
    Pool pool;
    // The ends of copies: two on the current device, one on the other, and two on the host.
    Block local[2], remote, pinned;
    char *pageable;
    unsigned sizes_given, launches_made;
} Worker;

// The plainest form of each call. The three APIs agree on these signatures.
typedef struct {
    int (*device_count)(int *);
    int (*set_device)(int);
    int (*stream_create)(Stream *);
    int (*event_create)(Event *);
    int (*event_record)(Event, Stream);
    int (*default_pool)(Pool *, int);
    int (*memory_info)(size_t *, size_t *);
    int (*alloc)(void **, size_t);
    int (*alloc_managed)(void **, size_t, unsigned);
    int (*alloc_pitch)(void **, size_t *, size_t, size_t);
    int (*alloc_async)(void **, size_t, Stream);
    int (*free)(void *);
    int (*alloc_host)(void **, size_t);
    int (*free_host)(void *);
    int (*host_register)(void *, size_t, unsigned);
    int (*host_unregister)(void *);
    int (*graph_instantiate)(Graph *, Graph, uint64_t);
    // The CUDA runtime has none of these.
    int (*reserve)(void **, size_t, size_t, void *, uint64_t);
    int (*unreserve)(void *, size_t);
    int (*create)(Handle *, size_t, const AllocationProperties *, uint64_t);
    int (*map)(void *, size_t, size_t, Handle, uint64_t);
    int (*unmap)(void *, size_t);
    int (*release)(Handle);
    int (*retain)(Handle *, void *);
    // HIP's frees take device and pinned memory alike.
    bool has_no_wrong_free;
} Api;

extern Api api;
extern int device_count;

// What an API's file provides, in the order of use.
void load_api(void);                  // main thread: fills `api`, and makes no GPU call
void start_api(void);                 // one worker: initialises, and resolves the kernels
void call_every_form(Worker *worker); // every worker, each round
void tear_down_contexts(Worker *worker); // one worker, while the others wait
void keep_memory(Worker *worker);        // every worker, last

// main.c
void use_device(Worker *worker, int device);
// Sizes vary from call to call, so that two wrong counts are unlikely to cancel out.
size_t next_size(Worker *worker);

// memory.c. Each exercise_ function makes the calls that it is given, checks them and tallies.
Block allocate(int place, size_t bytes);
void deallocate(Block block);
void exercise_alloc(Worker *, int place, int (*)(void **, size_t), int (*)(void *));
void exercise_alloc_flags(Worker *, int place, int (*)(void **, size_t, unsigned), int (*)(void *));
void exercise_async(Worker *, int (*)(void **, size_t, Stream), int (*)(void *, Stream));
void exercise_pool(Worker *, int (*)(void **, size_t, Pool, Stream), int (*)(void *, Stream));
void exercise_common_memory(Worker *);
void exercise_failures(Worker *);
void keep_common_memory(Worker *);

// One block of each kind that dies with its context.
typedef struct {
    Block blocks[5];
} ContextMemory;

// Also leaves behind pool and virtual memory, which must outlive the context.
ContextMemory fill_context(Worker *);
void tally_context_freed(const ContextMemory *);

// virtual.c
// Here `address` holds the handle.
Block create_physical(Location location, size_t bytes);
void exercise_virtual_memory(Worker *);
void keep_mapped_but_released(int device);
void keep_virtual_memory(Worker *);

// copies.c
typedef struct {
    void *to, *from;
    size_t bytes;
    CopyKind direction;
} Copy;

enum { ROWS = 7, SLICES = 3, PITCH = 8192 };
#define EACH_DIRECTION(direction) \
    for (CopyKind direction = HOST_TO_HOST; direction < INFERRED; direction++)

// Picks the ends and the size of one row, and tallies `rows` of them.
Copy plan_copy(Worker *, CopyKind direction, size_t rows);
// The same, from the current device to the other.
Copy plan_peer_copy(Worker *);
// With INFERRED, these two copy once in each direction.
void exercise_copy(Worker *, CopyKind direction, int (*)(void *, void *, size_t));
void exercise_copy_async(Worker *, CopyKind direction, int (*)(void *, void *, size_t, Stream));
void exercise_copy_kinds(Worker *, int (*)(void *, void *, size_t, CopyKind));
void exercise_copy_kinds_async(Worker *, int (*)(void *, void *, size_t, CopyKind, Stream));
void exercise_copy_2d_kinds(Worker *, int (*)(PITCHED_COPY));
void exercise_copy_2d_kinds_async(Worker *, int (*)(PITCHED_COPY, Stream));
void exercise_peer_copies(Worker *, int (*)(void *, int, void *, int, size_t),
                          int (*)(void *, int, void *, int, size_t, Stream));

// One copy in each direction.
typedef struct {
    void *to[INFERRED], *from[INFERRED];
    size_t bytes[INFERRED], count;
    CopyAttributes attributes;
    size_t attribute_start;
} Batch;

Batch plan_batch(Worker *);
void exercise_batch(Worker *, int (*)(void **, void **, size_t *, size_t, CopyAttributes *,
                                      size_t *, size_t, size_t *, Stream));

// launches.c
typedef struct {
    const char *mangled, *demangled;
    void (*stub)(void);
} Kernel;

enum { KERNEL_COUNT = 5, SHARED_BYTES = 1024 };
extern const Kernel KERNELS[KERNEL_COUNT];
static const Dim3 GRID = {64, 4, 2}, BLOCK = {32, 8, 1};
#define FLAT_SHAPE GRID.x, GRID.y, GRID.z, BLOCK.x, BLOCK.y, BLOCK.z

// Picks the next kernel, and tallies a launch of it.
int plan_launch(Worker *);
void register_stubs(int (*)(REGISTRATION));
void exercise_stub_launch(Worker *, int (*)(STUB_LAUNCH));
void exercise_graph(Worker *, int (*begin)(Stream, int), int (*end)(Stream, Graph *),
                    int (*launch)(Graph, Stream));
void exercise_stream_sync(Worker *, int (*)(Stream));
void exercise_event_sync(Worker *, int (*)(Event));
void exercise_device_sync(int (*)(void));

// driver_linked.c or driver_looked_up.c
void bind_driver(Driver *driver);
