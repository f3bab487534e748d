// `vendor-calls LIBRARY` makes a known number of calls on a vendor's own libcuda, libcudart or
// libamdhip64. With no GPU they all fail, but probes still see their arguments and results.
#include <dlfcn.h>

#include "api/runtime.h"
#include "common/library.h"
#include "common/program.h"
#include "common/tally.h"

enum { BLOCK_BYTES = 1 << 20, MAX_CODE = 1023 };
// They differ, so that a copy counted in the wrong direction shows.
static const size_t COPY_BYTES[] = {
    [HOST_TO_DEVICE] = 4096, [DEVICE_TO_HOST] = 1024, [DEVICE_TO_DEVICE] = 256};

typedef enum { ALLOC, FREE, LAUNCH, COPY, SYNC = COPY + 3, CALLS = SYNC + 3 } Call;

// Copies are in the order of CopyKind, and syncs in that of SyncKind.
static const struct Api {
    const char *name;
    bool is_driver;
    const char *symbols[CALLS];
} APIS[] = {
    {"hip", false,
     {"hipMalloc", "hipFree", "hipLaunchKernel", "hipMemcpy", "hipMemcpy", "hipMemcpy",
      "hipStreamSynchronize", "hipEventSynchronize", "hipDeviceSynchronize"}},
    {"runtime", false,
     {"cudaMalloc", "cudaFree", "cudaLaunchKernel", "cudaMemcpy", "cudaMemcpy", "cudaMemcpy",
      "cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize"}},
    {"driver", true,
     {"cuMemAlloc_v2", "cuMemFree_v2", "cuLaunchKernel", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2",
      "cuMemcpyDtoD_v2", "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize"}},
};

static CommonFlags flags = {.threads = 1, .rounds = 100};
static const struct Api *api;
static void *functions[CALLS];
static _Atomic size_t results[CALLS][MAX_CODE + 1];

static int note(Call call, int code) {
    if (code < 0 || code > MAX_CODE)
        errx(1, "%s returned %d, which is no known code", api->symbols[call], code);
    results[call][code]++;
    return code;
}

// The function for `call`, with the given parameter types.
#define AS(call, ...) ((int (*)(__VA_ARGS__))functions[call])

static void unregistered_stub(void) {}

static void launch(void) {
    const Dim3 grid = {64, 4, 2}, block = {32, 8, 1};
    if (api->is_driver)
        note(LAUNCH, AS(LAUNCH, Function, GRID_AND_BLOCK, unsigned, Stream, void **, void **)(
                         unregistered_stub, 64, 4, 2, 32, 8, 1, 0, NULL, NULL, NULL));
    else
        note(LAUNCH, AS(LAUNCH, STUB_LAUNCH)(unregistered_stub, grid, block, NULL, 0, NULL));
    tally_launch(NULL);
}

static void copy(CopyKind direction, char *device) {
    char host[4096] = {0};
    void *to = direction == DEVICE_TO_HOST ? host : device;
    void *from = direction == HOST_TO_DEVICE ? host : device + BLOCK_BYTES / 2;
    Call call = COPY + direction - HOST_TO_DEVICE;
    size_t bytes = COPY_BYTES[direction];
    note(call, api->is_driver ? AS(call, void *, void *, size_t)(to, from, bytes)
                              : AS(call, void *, void *, size_t, CopyKind)(to, from, bytes, direction));
    tally_copy(direction, bytes);
}

static void run_round(void) {
    static char stand_in[BLOCK_BYTES];
    Block block = {.bytes = BLOCK_BYTES};
    int code = note(ALLOC, AS(ALLOC, void **, size_t)(&block.address, block.bytes));
    if (code == SUCCESS)
        tally_allocation(block);
    else
        tally_failure(block, code);

    launch();
    for (CopyKind direction = HOST_TO_DEVICE; direction <= DEVICE_TO_DEVICE; direction++)
        copy(direction, code == SUCCESS ? block.address : stand_in);
    for (SyncKind kind = SYNC_STREAM; kind <= SYNC_DEVICE; kind++) {
        Call call = SYNC + kind;
        note(call, kind == SYNC_DEVICE ? AS(call, void)() : AS(call, void *)(NULL));
        tally_sync(kind);
    }

    if (code == SUCCESS && note(FREE, AS(FREE, void *)(block.address)) == SUCCESS)
        tally_free(block);
}

static void work(int thread UNUSED) {
    for (int round = 0; round < flags.rounds; round++)
        run_round();
}

static void bind_api(const char *path) {
    void *library = open_library(path);
    for (api = APIS; !dlsym(library, api->symbols[ALLOC]);)
        if (++api == APIS + LENGTH(APIS))
            errx(1, "%s is not libcuda, libcudart or libamdhip64", path);
    for (Call call = 0; call < CALLS; call++)
        if (!(functions[call] = dlsym(library, api->symbols[call])))
            errx(1, "%s", dlerror());
}

static void print_codes(void) {
    for (Call call = 0; call < CALLS; call++) {
        // Calls that share a symbol are neighbours, and are printed as one.
        if (call + 1 < CALLS && functions[call + 1] == functions[call]) {
            for (int code = 0; code <= MAX_CODE; code++)
                results[call + 1][code] += results[call][code];
            continue;
        }
        printf("%s\"%s\":{", call ? "," : "", api->symbols[call]);
        for (int code = 0, printed = 0; code <= MAX_CODE; code++)
            if (results[call][code])
                printf("%s\"%d\":%zu", printed++ ? "," : "", code, results[call][code]);
        printf("}");
    }
}

int main(int argc, char **argv) {
    if (parse_common_flags(argc, argv, &flags) != argc - 1)
        errx(2, "give one library: libcuda, libcudart or libamdhip64");
    // The driver is left uninitialised, so that it refuses the made-up handles even with a GPU.
    bind_api(argv[argc - 1]);
    if (flags.wait)
        wait_for_go();
    run_on_threads(flags.threads, work);

    printf("{\"api\":\"%s\",\"codes\":{", api->name);
    print_codes();
    printf("},");
    tally_print_members(true);
    printf("}\n");
    fflush(stdout);
    sleep_us(1000 * flags.linger_ms);
}
