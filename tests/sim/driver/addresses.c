// Pretend device addresses, from one PROT_NONE reservation.
//
// The address freed last is the next one given out for that size, to any thread and for any
// device. That is the hardest case for an observer that sees calls return out of order.
#include <sys/mman.h>

#include "driver/internal.h"

enum { SMALLEST_BYTES = 512, SIZE_CLASSES = 64 };
static const size_t WANTED_BYTES = 1ull << 43;

typedef struct Spare {
    void *start;
    struct Spare *next;
} Spare;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Spare *spares[SIZE_CLASSES];
static _Atomic uintptr_t base, limit;
static uintptr_t unused;

// Takes less where the address space is smaller or limited.
static void reserve(void) {
    for (size_t bytes = WANTED_BYTES; bytes >= VIRTUAL_GRANULARITY; bytes /= 2) {
        void *start =
            mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (start != MAP_FAILED) {
            base = unused = (uintptr_t)start;
            limit = base + bytes;
            return;
        }
    }
}

static int size_class(size_t bytes) { return 64 - __builtin_clzl((bytes - 1) | (SMALLEST_BYTES - 1)); }

void *take_addresses(size_t bytes) {
    if (bytes == 0 || bytes > WANTED_BYTES)
        return NULL;
    int class = size_class(bytes);
    HOLD(&lock);
    Spare *spare = spares[class];
    if (spare) {
        void *start = spare->start;
        spares[class] = spare->next;
        free(spare);
        return start;
    }
    if (!base)
        reserve();
    size_t span = 1ull << class;
    size_t alignment = span < VIRTUAL_GRANULARITY ? span : VIRTUAL_GRANULARITY;
    uintptr_t start = (unused + alignment - 1) & -alignment;
    if (start + span > limit)
        return NULL;
    unused = start + span;
    return (void *)start;
}

void return_addresses(void *start, size_t bytes) {
    int class = size_class(bytes);
    Spare *spare = zeroed(sizeof *spare);
    HOLD(&lock);
    *spare = (Spare){start, spares[class]};
    spares[class] = spare;
}

bool is_device_address(const void *address) {
    return (uintptr_t)address >= base && (uintptr_t)address < limit;
}
