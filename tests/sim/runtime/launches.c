// Kernel registration, launches, graphs and waiting.
#include "core/table.h"
#include "runtime/internal.h"

// A kernel is known by its host stub, and by the handle from __cudaGetKernel.
typedef struct {
    Entry entry;
    const char *name;
    bool is_handle;
    Function function; // resolved at the first launch, as with lazy loading
} Kernel;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Table kernels;

// With no stub, the new record's own address is its key.
static Kernel *add_kernel(const void *stub, const char *name) {
    Kernel *kernel = zeroed(sizeof *kernel);
    *kernel = (Kernel){.entry.key = stub ? stub : kernel, .name = name, .is_handle = !stub};
    table_insert(&kernels, &kernel->entry);
    return kernel;
}

int rt_register_kernel(void **binary UNUSED, const void *stub, char *device_function UNUSED,
                       const char *name, int thread_limit UNUSED, void *thread_id UNUSED,
                       void *block_id UNUSED, Dim3 *block UNUSED, Dim3 *grid UNUSED,
                       int *warp_size UNUSED) {
    HOLD(&lock);
    add_kernel(stub, name);
    return SUCCESS;
}

int rt_kernel_handle(Function *result, const void *stub) {
    HOLD(&lock);
    Kernel *kernel = table_find(&kernels, stub);
    if (!kernel)
        return INVALID_DEVICE_FUNCTION;
    *result = add_kernel(NULL, kernel->name);
    return SUCCESS;
}

// Stubs go the way of runtime 12, through a module, and handles that of 13, through a library.
static int load(Kernel *kernel) {
    static Module module, library;
    if (kernel->is_handle) {
        if (!library)
            TRY(driver.cuLibraryLoadData(&library, "", NULL, NULL, 0, NULL, NULL, 0));
        return driver.cuLibraryGetKernel(&kernel->function, library, kernel->name);
    }
    if (!module)
        TRY(driver.cuModuleLoadData(&module, ""));
    return driver.cuModuleGetFunction(&kernel->function, module, kernel->name);
}

static int resolve(const void *stub_or_handle, Function *result) {
    HOLD(&lock);
    Kernel *kernel = table_find(&kernels, stub_or_handle);
    if (!kernel)
        return INVALID_DEVICE_FUNCTION;
    if (!kernel->function)
        TRY(load(kernel));
    *result = kernel->function;
    return SUCCESS;
}

int rt_launch(const void *stub, Dim3 grid, Dim3 block, void **arguments, size_t shared_bytes,
              Stream stream) {
    Function function;
    TRY(resolve(stub, &function));
    return PTSZ(cuLaunchKernel)(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                shared_bytes, stream, arguments, NULL);
}

int rt_launch_cooperative(const void *stub, Dim3 grid, Dim3 block, void **arguments,
                          size_t shared_bytes, Stream stream) {
    Function function;
    TRY(resolve(stub, &function));
    return PTSZ(cuLaunchCooperativeKernel)(function, grid.x, grid.y, grid.z, block.x, block.y,
                                           block.z, shared_bytes, stream, arguments);
}

int rt_launch_config(const RuntimeLaunchConfig *config, const void *stub, void **arguments) {
    Function function;
    TRY(resolve(stub, &function));
    DriverLaunchConfig converted = {config->grid,   config->block,      config->shared_bytes,
                                    config->stream, config->attributes, config->attribute_count};
    return PTSZ(cuLaunchKernelEx)(&converted, function, arguments, NULL);
}

int rt_stream_create(Stream *result) { return driver.cuStreamCreate(result, 0); }

int rt_event_create(Event *result) { return driver.cuEventCreate(result, 0); }

int rt_event_record(Event event, Stream stream) { return driver.cuEventRecord(event, stream); }

int rt_capture_begin(Stream stream, int mode) {
    return PTSZ(cuStreamBeginCapture_v2)(stream, mode);
}

int rt_capture_end(Stream stream, Graph *result) {
    return PTSZ(cuStreamEndCapture)(stream, result);
}

int rt_graph_instantiate(Graph *result, Graph graph, uint64_t flags) {
    return driver.cuGraphInstantiateWithFlags(result, graph, flags);
}

int rt_graph_launch(Graph graph, Stream stream) { return PTSZ(cuGraphLaunch)(graph, stream); }

int rt_sync_stream(Stream stream) { return PTSZ(cuStreamSynchronize)(stream); }

int rt_sync_event(Event event) { return driver.cuEventSynchronize(event); }

int rt_sync_device(void) { return driver.cuCtxSynchronize(); }
