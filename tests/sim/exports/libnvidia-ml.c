// libnvidia-ml.so.1 of driver 595: the exports under nvml/, and these newer ones.
#include "nvml/internal.h"

const Release RELEASE = {"595.45.04", 13020, .last_field = 273};

PUBLIC int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *result) {
    ENTER_GPU(gpu);
    if (result->version != STRUCT_VERSION(MemoryV2, 2))
        return NVML_VERSION_MISMATCH;
    *result = memory_of(gpu);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, ProcessInfo *result) {
    ENTER_GPU(gpu);
    return list_processes(gpu, count, result);
}

EMPTY_PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v3)
EMPTY_PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3)

PUBLIC int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, uint64_t *reasons) {
    ENTER_WHOLE(gpu);
    *reasons = throttle_reasons(gpu);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetTemperatureV(Gpu *gpu, Temperature *result) {
    ENTER_WHOLE(gpu);
    if (result->version != STRUCT_VERSION(Temperature, 1))
        return NVML_VERSION_MISMATCH;
    result->celsius = reading(gpu, READING_temperature);
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetNumaNodeId(Gpu *gpu, unsigned *node) {
    ENTER_WHOLE(gpu);
    *node = reading(gpu, READING_numa_node);
    return SUCCESS;
}

// PyTorch cannot word an OutOfMemoryError unless these exist.
PUBLIC int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
PUBLIC int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
PUBLIC int nvmlDeviceGetGpuFabricInfoV(void) { return NVML_NOT_SUPPORTED; }
