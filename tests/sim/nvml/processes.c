// Memory, and the processes that use a device.
#include "nvml/internal.h"

typedef struct {
    unsigned pid;
    uint64_t used_bytes;
    unsigned busy_percent;
} User;

typedef struct {
    unsigned count;
    User list[MAX_PROCESSES + LENGTH(conf.rules)];
} Users;

typedef enum { HOST_PIDS, OWN_PIDS, NO_PIDS } PidView;

// `answers` counts the lists given out so far. Calls that only ask for a length are left out, or
// a caller that makes the two in turn would always get the same view.
static PidView pid_view(unsigned answers) {
    const Rule *rule = find_rule(PIDS, NULL, ANY_DEVICE);
    if (!rule || strcmp(rule->name, "host") == 0)
        return HOST_PIDS;
    if (strcmp(rule->name, "alternate") == 0)
        return answers % 2 ? OWN_PIDS : HOST_PIDS;
    return strcmp(rule->name, "own") == 0 ? OWN_PIDS : NO_PIDS;
}

static void find_users(const Gpu *gpu, PidView view, Users *users) {
    users->count = 0;
    if (!holds_work(gpu) || view == NO_PIDS)
        return;
    machine_reap_device(gpu->device);
    for (Process *process = machine->processes; process < machine->processes + MAX_PROCESSES;
         process++) {
        const Usage *usage = &process->usage[gpu->device];
        if (process->own_pid && (usage->contexts > 0 || usage->used_bytes))
            users->list[users->count++] = (User){
                view == OWN_PIDS ? process->own_pid : process_outer_pid(process),
                usage->used_bytes + reading(gpu, READING_context_bytes),
                process_busy_percent(usage),
            };
    }
    EACH_RULE(rule)
        if (rule->verb == PROCESS && rule->device == gpu->device)
            users->list[users->count++] = (User){rule->value, rule->second_value, 0};
}

MemoryV2 memory_of(const Gpu *gpu) {
    Users users;
    find_users(gpu, OWN_PIDS, &users);
    // As on an H100, NVML counts 479 MiB in each 80 GiB that no program can have.
    uint64_t usable = machine->device_bytes / (gpu->instance ? mig_instances(gpu) : 1);
    uint64_t reserved = (usable >> 20) * 479 / 81080 << 20;
    MemoryV2 memory = {
        .version = STRUCT_VERSION(MemoryV2, 2),
        .total = usable + reserved,
        .reserved = reading_or(gpu, READING_memory_reserved, reserved),
    };
    for (unsigned i = 0; i < users.count; i++)
        memory.used += users.list[i].used_bytes;
    memory.used = reading_or(gpu, READING_memory_used, memory.used);
    uint64_t taken = memory.used + memory.reserved;
    memory.free = taken < memory.total ? memory.total - taken : 0;
    return memory;
}

// The first version counts reserved memory as used.
PUBLIC int nvmlDeviceGetMemoryInfo(Gpu *gpu, MemoryV1 *result) {
    ENTER_GPU(gpu);
    MemoryV2 memory = memory_of(gpu);
    *result = (MemoryV1){memory.total, memory.free, memory.used + memory.reserved};
    return SUCCESS;
}

int list_processes(const Gpu *gpu, unsigned *count, ProcessInfo *processes) {
    static atomic_uint answers[MAX_DEVICES];
    Users users;
    find_users(gpu, pid_view(answers[gpu->device]), &users);
    unsigned room = processes ? *count : 0;
    *count = users.count;
    if (users.count > room)
        return NVML_INSUFFICIENT_SIZE;
    answers[gpu->device] += users.count > 0;
    bool mig = mig_instances(gpu);
    for (unsigned i = 0; i < users.count; i++)
        processes[i] = (ProcessInfo){
            users.list[i].pid, reading_or(gpu, READING_process_memory, users.list[i].used_bytes),
            mig ? 1 : NO_INSTANCE, mig ? 0 : NO_INSTANCE};
    return SUCCESS;
}

PUBLIC int nvmlDeviceGetComputeRunningProcesses_v2(Gpu *gpu, unsigned *count, ProcessInfo *result) {
    ENTER_GPU(gpu);
    return list_processes(gpu, count, result);
}

PUBLIC int nvmlDeviceGetComputeRunningProcesses(Gpu *gpu, unsigned *count, ProcessInfoV1 *result) {
    ENTER_GPU(gpu);
    ProcessInfo processes[LENGTH(((Users *)0)->list)];
    TRY(list_processes(gpu, count, result ? processes : NULL));
    for (unsigned i = 0; i < *count; i++)
        result[i] = (ProcessInfoV1){processes[i].pid, processes[i].used_bytes};
    return SUCCESS;
}

EMPTY_PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses)
EMPTY_PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v2)
EMPTY_PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses)
EMPTY_PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2)

// An idle process has no sample, and no samples at all is "not found".
PUBLIC int nvmlDeviceGetProcessUtilization(Gpu *gpu, ProcessSample *samples, unsigned *count,
                                           uint64_t last_seen_us) {
    static atomic_uint answers[MAX_DEVICES];
    ENTER_GPU(gpu);
    if (mig_instances(gpu))
        return NVML_NOT_SUPPORTED;
    Users users;
    find_users(gpu, pid_view(answers[gpu->device]), &users);
    uint64_t now_us = clock_ns(CLOCK_REALTIME) / 1000;
    unsigned room = samples ? *count : 0;
    *count = 0;
    for (User *user = users.list; user < users.list + users.count; user++) {
        if (!user->busy_percent || now_us <= last_seen_us)
            continue;
        unsigned memory = reading_at(gpu, READING_memory_utilization, user->busy_percent / 100.0);
        if (*count < room)
            samples[*count] = (ProcessSample){user->pid, now_us, user->busy_percent, memory, 0, 0};
        ++*count;
    }
    if (*count == 0 || *count > room)
        return *count ? NVML_INSUFFICIENT_SIZE : NVML_NOT_FOUND;
    answers[gpu->device]++;
    return SUCCESS;
}
