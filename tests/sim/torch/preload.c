// libtorchpreload.so: under LD_PRELOAD, lets real PyTorch for CUDA allocate on the simulated GPU.
//
// NVIDIA's runtime cannot start over the simulated driver, whose private tables it asks for. So this
// takes the runtime calls that the allocator makes, and leaves the rest, such as the registration
// of kernels, to the real library. `torch.empty` works; whatever launches a kernel does not.
#include "runtime/internal.h"

// The start of cudaDeviceProp, as CUDA 13 has it.
typedef struct {
    char name[256];
    Uuid uuid;
    char luid[8];
    unsigned luid_mask;
    size_t total_bytes;
    char limits[64];
    int major, minor;
    char more_limits[200];
    int pci_bus, pci_device, pci_domain;
} Properties;
_Static_assert(offsetof(Properties, pci_bus) == 568, "where driver_types.h has pciBusID");

#define TORCH_API(ROW) \
    ROW(cudaGetDeviceCount, INIT, rt_device_count, int *) \
    ROW(cudaGetDevice, INIT, rt_get_device, int *) \
    ROW(cudaSetDevice, INIT, rt_set_device, int) \
    ROW(cudaMemGetInfo, CONTEXT, rt_memory_info, size_t *, size_t *) \
    ROW(cudaMalloc, CONTEXT, rt_alloc, void **, size_t) \
    ROW(cudaFree, CONTEXT, rt_free, void *) \
    ROW(cudaDeviceSynchronize, CONTEXT, rt_sync_device)

// The simulated runtime has no use for these.
#define TORCH_ONLY_API(ROW) \
    ROW(cudaGetDeviceProperties, CONTEXT, torch_properties, Properties *, int) \
    ROW(cudaDriverGetVersion, INIT, torch_driver_version, int *) \
    ROW(cudaGetLastError, NOTHING, torch_no_error) \
    ROW(cudaPeekAtLastError, NOTHING, torch_no_error) \
    ROW(cudaStreamIsCapturing, CONTEXT, torch_not_capturing, Stream, int *) \
    /* Its further outputs have a meaning only during a capture. */ \
    ROW(cudaStreamGetCaptureInfo, CONTEXT, torch_not_capturing, Stream, int *) \
    ROW(cudaDeviceGetStreamPriorityRange, CONTEXT, torch_priorities, int *, int *) \
    ROW(cudaGetDriverEntryPointByVersion, INIT, torch_entry_point, const char *, void **, \
        unsigned, uint64_t, int *)

static int torch_properties(Properties *properties, int ordinal) {
    // An architecture that every current PyTorch is built for.
    *properties = (Properties){.name = "Simulated GPU", .major = 9};
    size_t free_bytes;
    TRY(driver.cuDeviceGetUuid(&properties->uuid, ordinal));
    // PyTorch finds the device in NVML by this, to word an OutOfMemoryError.
    properties->pci_domain = PCI_DOMAIN;
    properties->pci_bus = pci_bus(properties->uuid.bytes[15]);
    // All devices are the same size.
    return rt_memory_info(&free_bytes, &properties->total_bytes);
}

static int torch_driver_version(int *version) { return driver.cuDriverGetVersion(version); }

// Each call has already returned its error.
static int torch_no_error(void) { return SUCCESS; }

static int torch_not_capturing(Stream stream UNUSED, int *status) {
    *status = 0;
    return SUCCESS;
}

static int torch_priorities(int *least, int *greatest) {
    *least = 0;
    *greatest = -1;
    return SUCCESS;
}

static int unsupported(void) { return NOT_SUPPORTED; }

// PyTorch insists on finding every driver function that it may ever call.
static int torch_entry_point(const char *name, void **result, unsigned version, uint64_t flags,
                             int *status) {
    if (cuGetProcAddress_v2(name, result, version, flags, NULL) != SUCCESS)
        *result = unsupported;
    if (status)
        *status = 0;
    return SUCCESS;
}

TORCH_ONLY_API(DECLARE_EXPORT)

#define EXPORT_ROW(...) EXPORT(PUSH_FIRST, runtime_enter, __VA_ARGS__)
TORCH_API(EXPORT_ROW)
TORCH_ONLY_API(EXPORT_ROW)
