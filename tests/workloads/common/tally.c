#include "common/tally.h"

#include <string.h>
#include <unistd.h>

#include "common/program.h"

enum { MAX_DEVICES = 16, MAX_KERNELS = 4096, MAX_LISTED_FAILURES = 4096 };

typedef struct {
    size_t allocations, frees, failed, live_bytes, peak_bytes;
} Ledger;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Ledger device_memory, pinned_memory;
static struct {
    bool used;
    size_t live_bytes;
} devices[MAX_DEVICES];
static struct {
    const char *name;
    size_t launches;
} kernels[MAX_KERNELS];
static struct {
    size_t bytes;
    int code;
} failures[MAX_LISTED_FAILURES];
static size_t failure_count, launches;
// Atomic and not under the lock, so that the tally does not make the threads take turns.
static _Atomic size_t graph_launches, copied_bytes[INFERRED], syncs[SYNC_DEVICE + 1];

static Ledger *ledger_of(Block block) {
    return block.place == PINNED ? &pinned_memory : &device_memory;
}

void tally_allocation(Block block) {
    HOLD(&lock);
    Ledger *ledger = ledger_of(block);
    ledger->allocations++;
    ledger->live_bytes += block.bytes;
    if (ledger->live_bytes > ledger->peak_bytes)
        ledger->peak_bytes = ledger->live_bytes;
    if (block.place != PINNED) {
        devices[block.place].used = true;
        devices[block.place].live_bytes += block.bytes;
    }
}

void tally_free(Block block) {
    HOLD(&lock);
    ledger_of(block)->frees++;
    ledger_of(block)->live_bytes -= block.bytes;
    if (block.place != PINNED)
        devices[block.place].live_bytes -= block.bytes;
}

void tally_failure(Block block, int code) {
    HOLD(&lock);
    ledger_of(block)->failed++;
    if (failure_count < MAX_LISTED_FAILURES) {
        failures[failure_count].bytes = block.bytes;
        failures[failure_count++].code = code;
    }
}

void tally_launch(const char *name) {
    HOLD(&lock);
    launches++;
    if (!name)
        return;
    size_t i = 0;
    while (kernels[i].name && strcmp(kernels[i].name, name) != 0)
        if (++i == MAX_KERNELS)
            errx(1, "the tally holds at most %d kernels", MAX_KERNELS);
    kernels[i].name = name;
    kernels[i].launches++;
}

void tally_graph_launch(void) { graph_launches++; }

void tally_copy(CopyKind direction, size_t bytes) { copied_bytes[direction] += bytes; }

void tally_sync(SyncKind kind) { syncs[kind]++; }

void tally_forget_parent(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    device_memory = pinned_memory = (Ledger){0};
    failure_count = launches = graph_launches = 0;
    memset(devices, 0, sizeof devices);
    memset(kernels, 0, sizeof kernels);
    memset(copied_bytes, 0, sizeof copied_bytes);
    memset(syncs, 0, sizeof syncs);
}

static void print_ledger(const char *key, const Ledger *ledger) {
    printf(",\"%s\":{\"allocations\":%zu,\"frees\":%zu,\"failed\":%zu,\"live_bytes\":%zu,"
           "\"peak_bytes\":%zu}",
           key, ledger->allocations, ledger->frees, ledger->failed, ledger->live_bytes,
           ledger->peak_bytes);
}

static void print_devices(void) {
    printf(",\"live_bytes_by_device\":{");
    for (int device = 0, printed = 0; device < MAX_DEVICES; device++)
        if (devices[device].used)
            printf("%s\"%d\":%zu", printed++ ? "," : "", device, devices[device].live_bytes);
    printf("}");
}

static void print_launches(void) {
    printf(",\"launches\":{\"count\":%zu,\"graphs\":%zu},\"kernels\":{", launches, graph_launches);
    for (int i = 0; i < MAX_KERNELS && kernels[i].name; i++) {
        printf("%s", i ? "," : "");
        print_json_string(kernels[i].name);
        printf(":%zu", kernels[i].launches);
    }
    printf("}");
}

static void print_failures(void) {
    printf(",\"failures\":[");
    for (size_t i = 0; i < failure_count; i++)
        printf("%s{\"bytes\":%zu,\"code\":%d}", i ? "," : "", failures[i].bytes, failures[i].code);
    printf("]");
}

void tally_print_members(bool with_failures) {
    HOLD(&lock);
    printf("\"pid\":%d", getpid());
    print_ledger("device_memory", &device_memory);
    print_ledger("pinned_memory", &pinned_memory);
    print_devices();
    print_launches();
    printf(",\"copies\":{\"to_device_bytes\":%zu,\"to_host_bytes\":%zu,\"on_device_bytes\":%zu,"
           "\"on_host_bytes\":%zu}",
           copied_bytes[HOST_TO_DEVICE], copied_bytes[DEVICE_TO_HOST],
           copied_bytes[DEVICE_TO_DEVICE], copied_bytes[HOST_TO_HOST]);
    printf(",\"syncs\":{\"stream\":%zu,\"event\":%zu,\"device\":%zu}", syncs[SYNC_STREAM],
           syncs[SYNC_EVENT], syncs[SYNC_DEVICE]);
    if (with_failures)
        print_failures();
}

void tally_print(bool with_failures) {
    flockfile(stdout);
    printf("{");
    tally_print_members(with_failures);
    printf("}\n");
    fflush(stdout);
    funlockfile(stdout);
}
