// The calls that answer with one or two figures about a whole device.
#include "nvml/internal.h"

// Defines an export that stores `expression`, which may use `gpu`.
#define GETTER(symbol, type, expression) \
    PUBLIC int symbol(Gpu *gpu, type *result) { \
        ENTER_WHOLE(gpu); \
        *result = (expression); \
        return SUCCESS; \
    }

GETTER(nvmlDeviceGetPowerUsage, unsigned, reading(gpu, READING_power_mw))
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, reading(gpu, READING_power_limit_mw))
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned, reading(gpu, READING_power_limit_mw))
GETTER(nvmlDeviceGetPowerManagementDefaultLimit, unsigned, 700000)
GETTER(nvmlDeviceGetTotalEnergyConsumption, uint64_t, energy_mj(gpu))
GETTER(nvmlDeviceGetPerformanceState, unsigned, reading(gpu, READING_performance_state))
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, uint64_t, throttle_reasons(gpu))
GETTER(nvmlDeviceGetSupportedClocksThrottleReasons, uint64_t, 0x1ff)
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, reading(gpu, READING_pcie_generation))
GETTER(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, 5)
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, reading(gpu, READING_pcie_width))
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, 16)
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, reading(gpu, READING_pcie_replays))
GETTER(nvmlDeviceGetArchitecture, unsigned, 9) // Hopper
GETTER(nvmlDeviceGetSupportedEventTypes, uint64_t,
       EVENT_SINGLE_BIT_ECC | EVENT_DOUBLE_BIT_ECC | EVENT_XID)

PUBLIC int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *result) {
    ENTER_GPU(gpu);
    if (mig_instances(gpu))
        return NVML_NOT_SUPPORTED;
    *result =
        (Utilization){reading(gpu, READING_utilization), reading(gpu, READING_memory_utilization)};
    return SUCCESS;
}

enum { CLOCK_MEMORY = 2, CLOCK_TYPES = 4 };

PUBLIC int nvmlDeviceGetClockInfo(Gpu *gpu, unsigned type, unsigned *mhz) {
    ENTER_WHOLE(gpu);
    *mhz = type == CLOCK_MEMORY ? reading(gpu, READING_memory_clock_mhz) : sm_clock_mhz(gpu);
    return type < CLOCK_TYPES ? SUCCESS : NVML_INVALID_ARGUMENT;
}

PUBLIC int nvmlDeviceGetMaxClockInfo(Gpu *gpu, unsigned type, unsigned *mhz) {
    ENTER_WHOLE(gpu);
    *mhz = type == CLOCK_MEMORY ? 2619 : 1980;
    return type < CLOCK_TYPES ? SUCCESS : NVML_INVALID_ARGUMENT;
}

PUBLIC int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *celsius) {
    ENTER_WHOLE(gpu);
    *celsius = reading(gpu, READING_temperature);
    return sensor == 0 ? SUCCESS : NVML_INVALID_ARGUMENT;
}

PUBLIC int nvmlDeviceGetTemperatureThreshold(Gpu *gpu, unsigned type, unsigned *celsius) {
    // Shutdown, slowdown, the memory's most and the GPU's most.
    static const unsigned THRESHOLDS[] = {92, 89, 95, 87};
    ENTER_WHOLE(gpu);
    if (type >= LENGTH(THRESHOLDS))
        return NVML_NOT_SUPPORTED;
    *celsius = THRESHOLDS[type];
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetEccMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    ENTER_WHOLE(gpu);
    *current = *pending = true;
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetTotalEccErrors(Gpu *gpu, unsigned uncorrected, unsigned lifetime UNUSED,
                                       uint64_t *count) {
    ENTER_WHOLE(gpu);
    *count = ecc_errors(gpu, uncorrected);
    return SUCCESS;
}

static uint64_t pcie_bytes(const Gpu *gpu, bool received) {
    return received ? TRAFFIC(gpu, pcie_received_bytes) : TRAFFIC(gpu, pcie_sent_bytes);
}

// Blocks for its window, as the real one does.
PUBLIC int nvmlDeviceGetPcieThroughput(Gpu *gpu, unsigned received, unsigned *kib_per_second) {
    enum { WINDOW_MS = 20 };
    ENTER_WHOLE(gpu);
    uint64_t before = pcie_bytes(gpu, received);
    sleep_us(1000 * WINDOW_MS);
    *kib_per_second = (pcie_bytes(gpu, received) - before) * (1000 / WINDOW_MS) / 1024;
    return SUCCESS;
}

static int check_link(const Gpu *gpu, unsigned link) {
    return link < reading(gpu, READING_nvlinks) ? SUCCESS : NVML_NOT_SUPPORTED;
}

// The links that are down are the last ones.
PUBLIC int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *active) {
    ENTER_WHOLE(gpu);
    *active = link + reading(gpu, READING_nvlinks_down) < reading(gpu, READING_nvlinks);
    return check_link(gpu, link);
}

PUBLIC int nvmlDeviceGetNvLinkVersion(Gpu *gpu, unsigned link, unsigned *version) {
    ENTER_WHOLE(gpu);
    *version = 6; // NVLink 4.0
    return check_link(gpu, link);
}

// The errors are all CRC errors, shared among the links.
PUBLIC int nvmlDeviceGetNvLinkErrorCounter(Gpu *gpu, unsigned link, unsigned type, uint64_t *count) {
    enum { CRC_FLIT = 2 };
    ENTER_WHOLE(gpu);
    TRY(check_link(gpu, link));
    *count = type == CRC_FLIT ? link_share(gpu, link, reading(gpu, READING_nvlink_errors)) : 0;
    return SUCCESS;
}
