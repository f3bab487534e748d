// nvmlDeviceGetFieldValues. The call succeeds, and each field has a result of its own.
#include "nvml/internal.h"

enum {
    ECC_SINGLE_VOLATILE = 3,
    ECC_DOUBLE_VOLATILE = 4,
    ECC_SINGLE_LIFETIME = 5,
    ECC_DOUBLE_LIFETIME = 6,
    NVLINK_CRC_FLIT_TOTAL = 38,
    NVLINK_CRC_DATA_TOTAL = 45,
    NVLINK_REPLAY_TOTAL = 52,
    NVLINK_RECOVERY_TOTAL = 59,
    MEMORY_TEMPERATURE = 82,
    ENERGY = 83,
    NVLINK_COUNT = 91,
    PCIE_REPLAYS = 94,
    NVLINK_DATA_SENT_KIB = 138,
    NVLINK_DATA_RECEIVED_KIB = 139,
    NVLINK_RAW_SENT_KIB = 140,
    NVLINK_RAW_RECEIVED_KIB = 141,
    NVLINK_LINK_REPLAYS = 161,
    NVLINK_LINK_RECOVERIES = 162,
    NVLINK_LINK_CRC = 163,
    PCIE_CORRECTABLE_ERRORS = 173,
    PCIE_NON_FATAL_ERRORS = 179,
    PCIE_FATAL_ERRORS = 180,
    POWER_AVERAGE = 185,
    POWER_INSTANT = 186,
    PCIE_SENT_BYTES = 197,
    PCIE_RECEIVED_BYTES = 198,
};

static int narrow(FieldValue *field, uint32_t value) {
    field->type = VALUE_UINT;
    field->value = value;
    return SUCCESS;
}

static int wide(FieldValue *field, uint64_t value) {
    field->type = VALUE_ULONG_LONG;
    field->value = value;
    return SUCCESS;
}

static int over_links(const Gpu *gpu, FieldValue *field, uint64_t total) {
    return reading(gpu, READING_nvlinks) ? wide(field, total) : NVML_NOT_SUPPORTED;
}

// Links share the total, so a caller that leaves the scope at 0 gets too little.
static int by_link(const Gpu *gpu, FieldValue *field, uint64_t total) {
    uint64_t links = reading(gpu, READING_nvlinks);
    if (!links || field->scope == ALL_LINKS)
        return over_links(gpu, field, total);
    if (field->scope >= links)
        return NVML_INVALID_ARGUMENT;
    return wide(field, link_share(gpu, field->scope, total));
}

static int read_field(const Gpu *gpu, FieldValue *field) {
    char name[32];
    snprintf(name, sizeof name, "field:%u", field->id);
    const Rule *failure = find_rule(FAIL, name, gpu->device);
    if (failure && failure->value != SUCCESS)
        return failure->value;
    const Rule *fixed = find_rule(FIELD, name + strlen("field:"), gpu->device);
    if (fixed)
        return wide(field, fixed->value);
    if (field->id > RELEASE.last_field)
        return NVML_INVALID_ARGUMENT;

    switch (field->id) {
    case ECC_SINGLE_VOLATILE:
    case ECC_SINGLE_LIFETIME:
        return wide(field, ecc_errors(gpu, false));
    case ECC_DOUBLE_VOLATILE:
    case ECC_DOUBLE_LIFETIME:
        return wide(field, ecc_errors(gpu, true));
    case MEMORY_TEMPERATURE:
        return narrow(field, reading(gpu, READING_memory_temperature));
    case ENERGY:
        return wide(field, energy_mj(gpu));
    case POWER_AVERAGE:
    case POWER_INSTANT:
        return narrow(field, reading(gpu, READING_power_mw));
    case PCIE_REPLAYS:
        return narrow(field, reading(gpu, READING_pcie_replays));
    case PCIE_CORRECTABLE_ERRORS:
        return narrow(field, reading(gpu, READING_pcie_errors));
    case PCIE_NON_FATAL_ERRORS:
    case PCIE_FATAL_ERRORS:
        return narrow(field, 0);
    case PCIE_SENT_BYTES: // these two wrap
        return narrow(field, TRAFFIC(gpu, pcie_sent_bytes));
    case PCIE_RECEIVED_BYTES:
        return narrow(field, TRAFFIC(gpu, pcie_received_bytes));
    case NVLINK_COUNT:
        return narrow(field, reading(gpu, READING_nvlinks));
    case NVLINK_DATA_SENT_KIB:
    case NVLINK_RAW_SENT_KIB:
        return by_link(gpu, field, TRAFFIC(gpu, nvlink_sent_bytes) / 1024);
    case NVLINK_DATA_RECEIVED_KIB:
    case NVLINK_RAW_RECEIVED_KIB:
        return by_link(gpu, field, TRAFFIC(gpu, nvlink_received_bytes) / 1024);
    case NVLINK_CRC_FLIT_TOTAL:
        return over_links(gpu, field, reading(gpu, READING_nvlink_errors));
    case NVLINK_CRC_DATA_TOTAL:
    case NVLINK_REPLAY_TOTAL:
    case NVLINK_RECOVERY_TOTAL:
        return over_links(gpu, field, 0);
    case NVLINK_LINK_CRC:
        return by_link(gpu, field, reading(gpu, READING_nvlink_errors));
    case NVLINK_LINK_REPLAYS:
    case NVLINK_LINK_RECOVERIES:
        return by_link(gpu, field, 0);
    default:
        return NVML_NOT_SUPPORTED;
    }
}

PUBLIC int nvmlDeviceGetFieldValues(Gpu *gpu, int count, FieldValue *fields) {
    ENTER_WHOLE(gpu);
    for (FieldValue *field = fields; field < fields + count; field++) {
        *field = (FieldValue){field->id, field->scope,
                              .timestamp_us = clock_ns(CLOCK_REALTIME) / 1000};
        field->result = read_field(gpu, field);
    }
    return SUCCESS;
}
