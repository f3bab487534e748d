// Handles, identity and MIG.
#include "nvml/internal.h"

Gpu *gpu_handle(int device, unsigned instance) {
    static Gpu handles[MAX_DEVICES][1 + MAX_INSTANCES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    HOLD(&lock);
    Gpu *gpu = &handles[device][instance];
    if (gpu->device != device || gpu->instance != instance)
        *gpu = (Gpu){device, instance};
    return gpu;
}

unsigned mig_instances(const Gpu *gpu) {
    const Rule *rule = find_rule(MIG, NULL, gpu->device);
    return !rule ? 0 : rule->value < MAX_INSTANCES ? rule->value : MAX_INSTANCES;
}

static void gpu_uuid(const Gpu *gpu, char uuid[UUID_SIZE]) {
    if (gpu->instance)
        snprintf(uuid, UUID_SIZE, "MIG-00000000-0000-0000-%04x-%012x", gpu->instance, gpu->device);
    else
        device_uuid(gpu->device, uuid);
}

PUBLIC int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER();
    *count = machine->device_count;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **result) {
    TRY(enter(__func__, index));
    if (index >= machine->device_count)
        return NVML_INVALID_ARGUMENT;
    *result = gpu_handle(index, 0);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetHandleByUUID(const char *wanted, Gpu **result) {
    ENTER();
    for (Gpu gpu = {0}; gpu.device < (int)machine->device_count; gpu.device++)
        for (gpu.instance = 0; gpu.instance <= mig_instances(&gpu); gpu.instance++) {
            char uuid[UUID_SIZE];
            gpu_uuid(&gpu, uuid);
            if (strcmp(uuid, wanted) == 0) {
                *result = gpu_handle(gpu.device, gpu.instance);
                return find_rule(LOST, NULL, gpu.device) ? NVML_GPU_IS_LOST : SUCCESS;
            }
        }
    return NVML_NOT_FOUND;
}

PUBLIC int nvmlDeviceGetUUID(Gpu *gpu, char *buffer, unsigned size) {
    ENTER_GPU(gpu);
    char uuid[UUID_SIZE];
    gpu_uuid(gpu, uuid);
    return copy_text(buffer, size, uuid);
}

PUBLIC int nvmlDeviceGetName(Gpu *gpu, char *buffer, unsigned size) {
    ENTER_GPU(gpu);
    return copy_text(buffer, size, gpu->instance ? "Simulated GPU MIG" : "Simulated GPU");
}

PUBLIC int nvmlDeviceGetIndex(Gpu *gpu, unsigned *index) {
    ENTER_GPU(gpu);
    *index = gpu->instance ? gpu->instance - 1 : (unsigned)gpu->device;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) {
    ENTER_WHOLE(gpu);
    *minor = gpu->device;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    ENTER_WHOLE(gpu);
    *major = 9;
    *minor = 0;
    return SUCCESS;
}

// In a PCI domain that real machines do not use, so that sysfs has nothing under this address.
static int pci_info(const char *symbol, Gpu *gpu, PciInfo *info) {
    TRY(enter_gpu(symbol, gpu));
    unsigned char bus = pci_bus(gpu->device);
    *info = (PciInfo){.domain = PCI_DOMAIN, .bus = bus, .device_id = 0x233010de};
    snprintf(info->short_bus_id, sizeof info->short_bus_id, "5151:%02X:00.0", bus);
    snprintf(info->bus_id, sizeof info->bus_id, "00005151:%02X:00.0", bus);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetPciInfo_v2(Gpu *gpu, PciInfo *info) { return pci_info(__func__, gpu, info); }

PUBLIC int nvmlDeviceGetPciInfo_v3(Gpu *gpu, PciInfo *info) { return pci_info(__func__, gpu, info); }

PUBLIC int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, Gpu **result) {
    ENTER();
    unsigned domain, bus;
    if (sscanf(bus_id, "%x:%x:", &domain, &bus) != 2)
        return NVML_INVALID_ARGUMENT;
    for (int device = 0; device < (int)machine->device_count; device++)
        if (domain == PCI_DOMAIN && bus == pci_bus(device)) {
            *result = gpu_handle(device, 0);
            return SUCCESS;
        }
    return NVML_NOT_FOUND;
}

PUBLIC int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    ENTER_WHOLE(gpu);
    *current = *pending = mig_instances(gpu) > 0;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) {
    ENTER_WHOLE(gpu);
    *count = MAX_INSTANCES;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned index, Gpu **result) {
    ENTER_WHOLE(gpu);
    if (index >= mig_instances(gpu))
        return index < MAX_INSTANCES ? NVML_NOT_FOUND : NVML_INVALID_ARGUMENT;
    *result = gpu_handle(gpu->device, index + 1);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Gpu *gpu, Gpu **result) {
    ENTER_GPU(gpu);
    *result = gpu_handle(gpu->device, 0);
    return gpu->instance ? SUCCESS : NVML_INVALID_ARGUMENT;
}

PUBLIC int nvmlDeviceIsMigDeviceHandle(Gpu *gpu, unsigned *result) {
    ENTER_GPU(gpu);
    *result = gpu->instance != 0;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetGpuInstanceId(Gpu *gpu, unsigned *id) {
    ENTER_GPU(gpu);
    *id = gpu->instance;
    return gpu->instance ? SUCCESS : NVML_NOT_SUPPORTED;
}

PUBLIC int nvmlDeviceGetComputeInstanceId(Gpu *gpu, unsigned *id) {
    ENTER_GPU(gpu);
    *id = 0;
    return gpu->instance ? SUCCESS : NVML_NOT_SUPPORTED;
}
