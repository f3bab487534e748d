// Copies in every direction, both stated and left for the library to infer.
#include "known/known.h"

Copy plan_copy(Worker *worker, CopyKind direction, size_t rows) {
    size_t bytes = next_size(worker);
    // Real programs copy to and from the middle of their allocations, pinned or not.
    size_t offset = worker->sizes_given % 3 * 512;
    char *device = (char *)worker->local[0].address + offset;
    char *host = worker->sizes_given % 5 < 2 ? worker->pinned.address : worker->pageable;
    Copy copies[] = {
        [HOST_TO_HOST] = {worker->pageable, worker->pinned.address, bytes, direction},
        [HOST_TO_DEVICE] = {device, host + offset, bytes, direction},
        [DEVICE_TO_HOST] = {host + offset, device, bytes, direction},
        [DEVICE_TO_DEVICE] = {worker->local[1].address, device, bytes, direction},
    };
    tally_copy(direction, bytes * rows);
    return copies[direction];
}

Copy plan_peer_copy(Worker *worker) {
    Copy copy = plan_copy(worker, DEVICE_TO_DEVICE, 1);
    copy.to = worker->remote.address;
    return copy;
}

void exercise_copy(Worker *worker, CopyKind stated, int (*call)(void *, void *, size_t)) {
    EACH_DIRECTION(direction) {
        if (stated == direction || stated == INFERRED) {
            Copy copy = plan_copy(worker, direction, 1);
            CHECK(call(copy.to, copy.from, copy.bytes));
        }
    }
}

void exercise_copy_async(Worker *worker, CopyKind stated,
                         int (*call)(void *, void *, size_t, Stream)) {
    EACH_DIRECTION(direction) {
        if (stated == direction || stated == INFERRED) {
            Copy copy = plan_copy(worker, direction, 1);
            CHECK(call(copy.to, copy.from, copy.bytes, worker->stream));
        }
    }
}

void exercise_copy_kinds(Worker *worker, int (*call)(void *, void *, size_t, CopyKind)) {
    EACH_DIRECTION(direction) {
        Copy copy = plan_copy(worker, direction, 1);
        CHECK(call(copy.to, copy.from, copy.bytes, direction));
        copy = plan_copy(worker, direction, 1);
        CHECK(call(copy.to, copy.from, copy.bytes, INFERRED));
    }
}

void exercise_copy_kinds_async(Worker *worker,
                               int (*call)(void *, void *, size_t, CopyKind, Stream)) {
    EACH_DIRECTION(direction) {
        Copy copy = plan_copy(worker, direction, 1);
        CHECK(call(copy.to, copy.from, copy.bytes, direction, worker->stream));
        copy = plan_copy(worker, direction, 1);
        CHECK(call(copy.to, copy.from, copy.bytes, INFERRED, worker->stream));
    }
}

void exercise_copy_2d_kinds(Worker *worker, int (*call)(PITCHED_COPY)) {
    EACH_DIRECTION(direction) {
        Copy copy = plan_copy(worker, direction, ROWS);
        CHECK(call(copy.to, PITCH, copy.from, PITCH, copy.bytes, ROWS, direction));
        copy = plan_copy(worker, direction, ROWS);
        CHECK(call(copy.to, PITCH, copy.from, PITCH, copy.bytes, ROWS, INFERRED));
    }
}

void exercise_copy_2d_kinds_async(Worker *worker, int (*call)(PITCHED_COPY, Stream)) {
    EACH_DIRECTION(direction) {
        Copy copy = plan_copy(worker, direction, ROWS);
        CHECK(call(copy.to, PITCH, copy.from, PITCH, copy.bytes, ROWS, direction, worker->stream));
        copy = plan_copy(worker, direction, ROWS);
        CHECK(call(copy.to, PITCH, copy.from, PITCH, copy.bytes, ROWS, INFERRED, worker->stream));
    }
}

void exercise_peer_copies(Worker *worker, int (*call)(void *, int, void *, int, size_t),
                          int (*call_async)(void *, int, void *, int, size_t, Stream)) {
    int to = worker->other_device, from = worker->device;
    Copy copy = plan_peer_copy(worker);
    CHECK(call(copy.to, to, copy.from, from, copy.bytes));
    copy = plan_peer_copy(worker);
    CHECK(call_async(copy.to, to, copy.from, from, copy.bytes, worker->stream));
}

Batch plan_batch(Worker *worker) {
    enum { IN_STREAM_ORDER = 1 };
    Batch batch = {.attributes.access_order = IN_STREAM_ORDER};
    EACH_DIRECTION(direction) {
        Copy copy = plan_copy(worker, direction, 1);
        batch.to[batch.count] = copy.to;
        batch.from[batch.count] = copy.from;
        batch.bytes[batch.count++] = copy.bytes;
    }
    return batch;
}

void exercise_batch(Worker *worker, int (*call)(void **, void **, size_t *, size_t,
                                                CopyAttributes *, size_t *, size_t, size_t *,
                                                Stream)) {
    Batch batch = plan_batch(worker);
    size_t failed_index;
    CHECK(call(batch.to, batch.from, batch.bytes, batch.count, &batch.attributes,
               &batch.attribute_start, 1, &failed_index, worker->stream));
}
