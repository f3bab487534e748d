// Allocations, each through the driver function that the real runtime uses.
#include "runtime/internal.h"

enum { PITCH_ELEMENT_BYTES = 4 };

int rt_memory_info(size_t *free_bytes, size_t *total_bytes) {
    return driver.cuMemGetInfo_v2(free_bytes, total_bytes);
}

int rt_alloc(void **result, size_t bytes) {
    if (result && bytes == 0) {
        *result = NULL;
        return SUCCESS;
    }
    return driver.cuMemAlloc_v2(result, bytes);
}

int rt_alloc_managed(void **result, size_t bytes, unsigned flags) {
    return driver.cuMemAllocManaged(result, bytes, flags);
}

int rt_alloc_pitch(void **result, size_t *pitch, size_t width, size_t height) {
    return driver.cuMemAllocPitch_v2(result, pitch, width, height, PITCH_ELEMENT_BYTES);
}

int rt_free(void *address) { return address ? driver.cuMemFree_v2(address) : SUCCESS; }

int rt_default_pool(Pool *result, int ordinal) {
    return driver.cuDeviceGetDefaultMemPool(result, ordinal);
}

int rt_alloc_async(void **result, size_t bytes, Stream stream) {
    return PTSZ(cuMemAllocAsync)(result, bytes, stream);
}

int rt_alloc_from_pool(void **result, size_t bytes, Pool pool, Stream stream) {
    return PTSZ(cuMemAllocFromPoolAsync)(result, bytes, pool, stream);
}

int rt_free_async(void *address, Stream stream) { return PTSZ(cuMemFreeAsync)(address, stream); }

int rt_alloc_host(void **result, size_t bytes) { return driver.cuMemHostAlloc(result, bytes, 0); }

int rt_alloc_host_flags(void **result, size_t bytes, unsigned flags) {
    return driver.cuMemHostAlloc(result, bytes, flags);
}

int rt_free_host(void *address) { return address ? driver.cuMemFreeHost(address) : SUCCESS; }

int rt_register(void *address, size_t bytes, unsigned flags) {
    return driver.cuMemHostRegister_v2(address, bytes, flags);
}

int rt_unregister(void *address) { return driver.cuMemHostUnregister(address); }
