// The figures that `set` in nvml.conf can fix, loosely those of an H100.
#pragma once

// ROW(name, value when idle, value when always busy). In between it follows the busy share.
#define READINGS(ROW) \
    ROW(utilization, 0, 100) \
    ROW(memory_utilization, 0, 40) \
    ROW(sm_activity, 0, 90) \
    ROW(sm_occupancy, 0, 45) \
    ROW(tensor_activity, 0, 50) \
    ROW(dram_activity, 0, 40) \
    ROW(memory_reserved, 0, 0) \
    ROW(context_bytes, 0, 0) \
    ROW(power_mw, 70000, 698000) \
    ROW(power_limit_mw, 700000, 700000) \
    ROW(temperature, 35, 70) \
    ROW(memory_temperature, 40, 65) \
    ROW(sm_clock_mhz, 1980, 1980) \
    ROW(memory_clock_mhz, 2619, 2619) \
    ROW(performance_state, 0, 0) \
    ROW(pcie_generation, 5, 5) \
    ROW(pcie_width, 16, 16) \
    ROW(pcie_replays, 0, 0) \
    ROW(pcie_errors, 0, 0) \
    ROW(nvlinks, 4, 4) \
    ROW(nvlinks_down, 0, 0) \
    ROW(nvlink_errors, 0, 0) \
    ROW(numa_node, 0, 0) \
    ROW(gpm_supported, 1, 1) \
    /* These are worked out from the machine's state, unless they are set. */ \
    ROW(memory_used, 0, 0) \
    ROW(process_memory, 0, 0) \
    ROW(energy_mj, 0, 0) \
    ROW(throttle_reasons, 0, 0) \
    ROW(pcie_sent_bytes, 0, 0) \
    ROW(pcie_received_bytes, 0, 0) \
    ROW(nvlink_sent_bytes, 0, 0) \
    ROW(nvlink_received_bytes, 0, 0) \
    ROW(ecc_corrected, 0, 0) \
    ROW(ecc_uncorrected, 0, 0)

#define READING_CONSTANT(name, ...) READING_##name,
typedef enum { READINGS(READING_CONSTANT) } Reading;
