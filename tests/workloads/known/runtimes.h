// What known-runtime and known-hip have in common.
#pragma once

#include "known/known.h"

#define RUNTIME_FIELDS(prefix) \
    .device_count = prefix##GetDeviceCount, \
    .set_device = prefix##SetDevice, \
    .stream_create = prefix##StreamCreate, \
    .event_create = prefix##EventCreate, \
    .event_record = prefix##EventRecord, \
    .default_pool = prefix##DeviceGetDefaultMemPool, \
    .memory_info = prefix##MemGetInfo, \
    .alloc = prefix##Malloc, \
    .alloc_managed = prefix##MallocManaged, \
    .alloc_pitch = prefix##MallocPitch, \
    .alloc_async = prefix##MallocAsync, \
    .free = prefix##Free, \
    .alloc_host = prefix##MallocHost, \
    .free_host = prefix##FreeHost, \
    .host_register = prefix##HostRegister, \
    .host_unregister = prefix##HostUnregister, \
    .graph_instantiate = prefix##GraphInstantiateWithFlags

// Only the last device is reset, so what is kept on the first must not be touched.
static inline void reset_last_device(Worker *worker, int (*reset)(void)) {
    use_device(worker, 0);
    if (device_count > 1)
        allocate(worker->device, next_size(worker));
    use_device(worker, device_count - 1);
    ContextMemory memory = fill_context(worker);
    tally_context_freed(&memory);
    CHECK(reset());
}

// A failed change of device must leave the current one as it was.
static inline void keep_after_bad_device(Worker *worker) {
    enum { NO_SUCH_DEVICE = 99 };
    use_device(worker, worker->other_device);
    EXPECT(INVALID_DEVICE, api.set_device(NO_SUCH_DEVICE));
    allocate(worker->device, next_size(worker));
}
