// The order of events in a known-answer workload. The main thread makes no GPU call.
#include "known/known.h"

// More than a thread holds at any other time, so the peak is the moment when all hold these.
static const size_t PEAK_DEVICE_BYTES = 48 * MIB, PEAK_PINNED_BYTES = 8 * MIB;

Api api;
int device_count;
static CommonFlags flags = {.threads = 4, .rounds = 3};
static pthread_barrier_t barrier;

static void meet(void) { pthread_barrier_wait(&barrier); }

void use_device(Worker *worker, int device) {
    worker->device = device % device_count;
    worker->other_device = (device + 1) % device_count;
    CHECK(api.set_device(worker->device));
    CHECK(api.stream_create(&worker->stream));
    CHECK(api.event_create(&worker->event));
    CHECK(api.default_pool(&worker->pool, worker->device));
}

size_t next_size(Worker *worker) { return 1000 + 24 * (worker->sizes_given++ % 251); }

static void run_round(Worker *worker, int device) {
    use_device(worker, device + 1);
    worker->remote = allocate(worker->device, BUFFER_BYTES);
    use_device(worker, device);
    worker->local[0] = allocate(worker->device, BUFFER_BYTES);
    worker->local[1] = allocate(worker->device, BUFFER_BYTES);
    worker->pinned = allocate(PINNED, BUFFER_BYTES);

    exercise_common_memory(worker);
    if (api.create)
        exercise_virtual_memory(worker);
    call_every_form(worker);

    deallocate(worker->pinned);
    deallocate(worker->local[1]);
    deallocate(worker->local[0]);
    deallocate(worker->remote);
}

static void reach_peak(Worker *worker) {
    Block blocks[3];
    for (int device = 0; device < 2; device++) {
        use_device(worker, device);
        blocks[device] = allocate(worker->device, PEAK_DEVICE_BYTES);
    }
    blocks[2] = allocate(PINNED, PEAK_PINNED_BYTES);
    meet();
    for (size_t i = 0; i < LENGTH(blocks); i++)
        deallocate(blocks[i]);
}

static void start(void) {
    start_api();
    CHECK(api.device_count(&device_count));
    if (device_count > 2)
        device_count = 2;
}

static void work(int index) {
    Worker worker = {.pageable = zeroed(BUFFER_BYTES), .sizes_given = 17 * index};
    if (index == 0)
        start();
    meet();
    for (int round = 0; round < flags.rounds; round++)
        run_round(&worker, index + round);
    use_device(&worker, index);
    exercise_failures(&worker);
    reach_peak(&worker);
    meet();
    if (index == 0)
        tear_down_contexts(&worker);
    meet();
    use_device(&worker, index);
    keep_common_memory(&worker);
    if (api.create)
        keep_virtual_memory(&worker);
    keep_memory(&worker);
    // `pageable` stays mapped: after a late attach, only the mappings tell that it is host memory.
}

int main(int argc, char **argv) {
    if (parse_common_flags(argc, argv, &flags) != argc)
        errx(2, "unexpected argument '%s'", argv[argc - 1]);
    load_api();
    if (flags.wait)
        wait_for_go();
    CHECK(pthread_barrier_init(&barrier, NULL, flags.threads));
    run_on_threads(flags.threads, work);
    tally_print(false);
    sleep_us(1000 * flags.linger_ms);
}
