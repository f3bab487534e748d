// Copies, each through a driver function that the real runtime can reach for it.
#include "runtime/internal.h"

static Side2D side(void *address, size_t pitch, MemoryType type) {
    if (type == MEMORY_HOST)
        return (Side2D){.type = type, .host = address, .pitch = pitch};
    return (Side2D){.type = type, .device = address, .pitch = pitch};
}

static int describe(Copy2D *copy, void *to, size_t to_pitch, void *from, size_t from_pitch,
                    size_t width, size_t height, CopyKind kind) {
    static const struct {
        MemoryType from, to;
    } TYPES[] = {
        [HOST_TO_HOST] = {MEMORY_HOST, MEMORY_HOST},
        [HOST_TO_DEVICE] = {MEMORY_HOST, MEMORY_DEVICE},
        [DEVICE_TO_HOST] = {MEMORY_DEVICE, MEMORY_HOST},
        [DEVICE_TO_DEVICE] = {MEMORY_DEVICE, MEMORY_DEVICE},
        [INFERRED] = {MEMORY_UNIFIED, MEMORY_UNIFIED},
    };
    if (kind >= LENGTH(TYPES))
        return INVALID_VALUE;
    *copy = (Copy2D){side(from, from_pitch, TYPES[kind].from), side(to, to_pitch, TYPES[kind].to),
                     width, height};
    return SUCCESS;
}

int rt_copy_2d(void *to, size_t to_pitch, void *from, size_t from_pitch, size_t width,
               size_t height, CopyKind kind) {
    Copy2D copy;
    TRY(describe(&copy, to, to_pitch, from, from_pitch, width, height, kind));
    return PTDS(cuMemcpy2DUnaligned_v2)(&copy);
}

int rt_copy_2d_async(void *to, size_t to_pitch, void *from, size_t from_pitch, size_t width,
                     size_t height, CopyKind kind, Stream stream) {
    Copy2D copy;
    TRY(describe(&copy, to, to_pitch, from, from_pitch, width, height, kind));
    return PTSZ(cuMemcpy2DAsync_v2)(&copy, stream);
}

int rt_copy(void *to, void *from, size_t bytes, CopyKind kind) {
    switch (kind) {
    case HOST_TO_DEVICE:
        return PTDS(cuMemcpyHtoD_v2)(to, from, bytes);
    case DEVICE_TO_HOST:
        return PTDS(cuMemcpyDtoH_v2)(to, from, bytes);
    case DEVICE_TO_DEVICE:
        return PTDS(cuMemcpyDtoD_v2)(to, from, bytes);
    case INFERRED:
        return PTDS(cuMemcpy)(to, from, bytes);
    default:
        return rt_copy_2d(to, bytes, from, bytes, bytes, 1, kind);
    }
}

int rt_copy_async(void *to, void *from, size_t bytes, CopyKind kind, Stream stream) {
    switch (kind) {
    case HOST_TO_DEVICE:
        return PTSZ(cuMemcpyHtoDAsync_v2)(to, from, bytes, stream);
    case DEVICE_TO_HOST:
        return PTSZ(cuMemcpyDtoHAsync_v2)(to, from, bytes, stream);
    case DEVICE_TO_DEVICE:
        return PTSZ(cuMemcpyDtoDAsync_v2)(to, from, bytes, stream);
    case INFERRED:
        return PTSZ(cuMemcpyAsync)(to, from, bytes, stream);
    default:
        return rt_copy_2d_async(to, bytes, from, bytes, bytes, 1, kind, stream);
    }
}

int rt_copy_peer(void *to, int to_ordinal, void *from, int from_ordinal, size_t bytes) {
    Context to_context, from_context;
    TRY(primary_context(to_ordinal, &to_context));
    TRY(primary_context(from_ordinal, &from_context));
    return driver.cuMemcpyPeer(to, to_context, from, from_context, bytes);
}

int rt_copy_peer_async(void *to, int to_ordinal, void *from, int from_ordinal, size_t bytes,
                       Stream stream) {
    Context to_context, from_context;
    TRY(primary_context(to_ordinal, &to_context));
    TRY(primary_context(from_ordinal, &from_context));
    return driver.cuMemcpyPeerAsync(to, to_context, from, from_context, bytes, stream);
}

int rt_copy_batch(void **destinations, void **sources, size_t *sizes, size_t count,
                  CopyAttributes *attributes, size_t *attribute_starts, size_t attribute_count,
                  size_t *failed_index, Stream stream) {
    return PTSZ(cuMemcpyBatchAsync)(destinations, sources, sizes, count, attributes,
                                    attribute_starts, attribute_count, failed_index, stream);
}
