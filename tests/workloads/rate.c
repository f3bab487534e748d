// `rate` makes one kind of driver call in a loop, with a fixed amount of busy work before each.
//
// The work is a count of steps and not a deadline, so time that a probe adds to a call shows in
// full in the elapsed time, as it would in a launch-bound job.
#include <getopt.h>
#include <inttypes.h>
#include <unistd.h>

#include "common/library.h"
#include "common/program.h"

#define OPERATIONS "launch|alloc|alloc-or-exit|pool|copy|sync|switch|thread"
typedef enum { LAUNCH, ALLOC, ALLOC_OR_EXIT, POOL, COPY, SYNC, SWITCH, THREAD } Operation;

enum { BLOCK_BYTES = 4096, CALLS_PER_CLOCK_READ = 256 };
static const uint64_t UNSET = UINT64_MAX;
static const char EMPTY_KERNEL[] = ".version 6.0\n.target sm_50\n.address_size 64\n"
                                   ".visible .entry _Z4idlev() { ret; }\n";

static struct {
    const char *library, *operation_name;
    Operation operation;
    uint64_t rate, calls, work, threads, linger_ms;
    double seconds;
    bool wait, repeat;
} flags = {DEFAULT_DRIVER, "launch", .calls = UNSET, .work = UNSET, .threads = 1, .seconds = 1};

typedef struct {
    uint64_t calls, failed, start_ns, end_ns, cpu_ns;
} Outcome;

static Driver cu;
static Context context;
static Function kernel;
static Pool pool;
static void *device_buffer;
static pthread_barrier_t start_line;
static Outcome *outcomes;

// Each step needs the last one's result, so its time depends little on the code around it.
__attribute__((noinline)) static void busy_work(uint64_t steps) {
    for (uint64_t value = steps; steps; steps--) {
        value *= value;
        __asm__ volatile("" : "+r"(value));
    }
}

// Makes no driver call, so every call that an observer sees is in the printed count.
static uint64_t calibrate(uint64_t rate) {
    enum { TRIALS = 15, STEPS = 1 << 20 };
    uint64_t best_ns = UINT64_MAX;
    for (int trial = 0; trial < TRIALS; trial++) {
        uint64_t start = clock_ns(CLOCK_MONOTONIC);
        busy_work(STEPS);
        uint64_t elapsed_ns = clock_ns(CLOCK_MONOTONIC) - start;
        best_ns = elapsed_ns < best_ns ? elapsed_ns : best_ns;
    }
    return 1e9 / rate * STEPS / best_ns;
}

static int ping[2], pong[2];

static void *echo(void *unused) {
    for (char byte; read(ping[0], &byte, 1) == 1 && write(pong[1], &byte, 1) == 1;) {}
    return unused;
}

// On one CPU, two wake-ups and two switches.
static int pass_a_byte(void) {
    char byte = 0;
    return write(ping[1], &byte, 1) != 1 || read(pong[0], &byte, 1) != 1;
}

static void *do_nothing(void *unused) { return unused; }

static int start_a_thread(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, do_nothing, NULL) || pthread_join(thread, NULL);
}

// It overwrites the driver's result before any instruction that is cheap to probe.
__attribute__((noinline)) static bool free_fails(void *block) {
    return cu.cuMemFree_v2(block) != SUCCESS;
}

// Allocations and frees take turns, and each is one call.
static inline int make_call(uint64_t index, void **block) {
    static char host_buffer[BLOCK_BYTES];
    switch (flags.operation) {
    case LAUNCH:
        return cu.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, NULL, NULL, NULL);
    case ALLOC:
        return index % 2 ? free_fails(*block) : cu.cuMemAlloc_v2(block, BLOCK_BYTES);
    case ALLOC_OR_EXIT:
        if (index % 2 ? cu.cuMemFree_v2(*block) : cu.cuMemAlloc_v2(block, BLOCK_BYTES))
            errx(1, "call %" PRIu64 " failed", index);
        return SUCCESS;
    case POOL:
        return index % 2 ? cu.cuMemFreeAsync(*block, NULL)
                         : cu.cuMemAllocFromPoolAsync(block, BLOCK_BYTES, pool, NULL);
    case COPY:
        return cu.cuMemcpyHtoDAsync_v2(device_buffer, host_buffer, BLOCK_BYTES, NULL);
    case SYNC:
        return cu.cuStreamSynchronize(NULL);
    case SWITCH:
        return pass_a_byte();
    case THREAD:
        return start_a_thread();
    }
    abort();
}

static void run_loop(int thread) {
    cu.cuCtxSetCurrent(context);
    pthread_barrier_wait(&start_line);
    clockid_t cpu = flags.operation >= SWITCH ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_THREAD_CPUTIME_ID;
    uint64_t cpu_start_ns = clock_ns(cpu);
    Outcome outcome = {.start_ns = clock_ns(CLOCK_MONOTONIC)};
    uint64_t deadline_ns = outcome.start_ns + (uint64_t)(flags.seconds * 1e9);
    for (void *block = NULL; outcome.calls < flags.calls; outcome.calls++) {
        if (flags.calls == UNSET && outcome.calls % CALLS_PER_CLOCK_READ == 0 &&
            clock_ns(CLOCK_MONOTONIC) >= deadline_ns)
            break;
        busy_work(flags.work);
        outcome.failed += make_call(outcome.calls, &block) != SUCCESS;
    }
    outcome.end_ns = clock_ns(CLOCK_MONOTONIC);
    outcome.cpu_ns = clock_ns(cpu) - cpu_start_ns;
    outcomes[thread] = outcome;
}

// A real driver with no GPU refuses all this, and then every call in the loop. That is expected.
static void prepare(void) {
    if (cu.cuInit(0) != SUCCESS)
        return;
    Module module;
    CHECK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cu.cuCtxSetCurrent(context));
    if (flags.operation == LAUNCH) {
        CHECK(cu.cuModuleLoadData(&module, EMPTY_KERNEL));
        CHECK(cu.cuModuleGetFunction(&kernel, module, "_Z4idlev"));
    } else if (flags.operation == POOL) {
        CHECK(cu.cuDeviceGetDefaultMemPool(&pool, 0));
    } else if (flags.operation == COPY) {
        CHECK(cu.cuMemAlloc_v2(&device_buffer, BLOCK_BYTES));
    } else if (flags.operation == SWITCH) {
        pthread_t thread;
        CHECK(pipe(ping) || pipe(pong) || pthread_create(&thread, NULL, echo, NULL));
    }
}

static void report(void) {
    Outcome all = {.start_ns = UINT64_MAX};
    uint64_t thread_ns = 0;
    for (Outcome *each = outcomes; each < outcomes + flags.threads; each++) {
        all.calls += each->calls;
        all.failed += each->failed;
        all.cpu_ns += each->cpu_ns;
        all.start_ns = each->start_ns < all.start_ns ? each->start_ns : all.start_ns;
        all.end_ns = each->end_ns > all.end_ns ? each->end_ns : all.end_ns;
        thread_ns += each->end_ns - each->start_ns;
    }
    printf("{\"pid\":%d,\"op\":\"%s\",\"threads\":%" PRIu64 ",\"work\":%" PRIu64
           ",\"calls\":%" PRIu64 ",\"failed\":%" PRIu64 ",\"elapsed_ns\":%" PRIu64
           ",\"cpu_ns\":%" PRIu64 ",\"ns_per_call\":%.2f}\n",
           getpid(), flags.operation_name, flags.threads, flags.work, all.calls, all.failed,
           all.end_ns - all.start_ns, all.cpu_ns, all.calls ? (double)thread_ns / all.calls : 0);
    fflush(stdout);
}

static void parse_flags(int argc, char **argv) {
    static const struct option OPTIONS[] = {
        {"op", required_argument, NULL, 'o'},      {"lib", required_argument, NULL, 'b'},
        {"rate", required_argument, NULL, 'r'},    {"work", required_argument, NULL, 'k'},
        {"calls", required_argument, NULL, 'c'},   {"seconds", required_argument, NULL, 's'},
        {"threads", required_argument, NULL, 't'}, {"linger", required_argument, NULL, 'l'},
        {"wait", no_argument, NULL, 'w'},          {"repeat", no_argument, NULL, 'p'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        if (option == 'o')
            flags.operation = parse_choice(flags.operation_name = optarg, OPERATIONS);
        else if (option == 'b')
            flags.library = optarg;
        else if (option == 'r')
            flags.rate = parse_number(optarg);
        else if (option == 'k')
            flags.work = parse_number(optarg);
        else if (option == 'c')
            flags.calls = parse_number(optarg);
        else if (option == 's')
            flags.seconds = parse_decimal(optarg);
        else if (option == 't')
            flags.threads = parse_number(optarg);
        else if (option == 'l')
            flags.linger_ms = parse_number(optarg);
        else if (option == 'w')
            flags.wait = true;
        else if (option == 'p')
            flags.repeat = true;
        else
            errx(2, "flags: --op " OPERATIONS ", --lib PATH, --rate N, --work STEPS, --calls N, "
                    "--seconds S, --threads N, --linger MS, --wait, --repeat");
    }
    if (optind != argc)
        errx(2, "unexpected argument '%s'", argv[optind]);
    if (flags.threads < 1)
        errx(2, "--threads must be at least 1");
    if (flags.threads > 1 && flags.operation >= SWITCH)
        errx(2, "--op switch and --op thread make their own threads");
}

int main(int argc, char **argv) {
    parse_flags(argc, argv);
    if (flags.work == UNSET)
        flags.work = flags.rate ? calibrate(flags.rate) : 0;
    if (flags.calls == UNSET && flags.rate)
        flags.calls = flags.rate * flags.seconds + 0.5;
    cu = open_driver(flags.library);
    if (flags.wait)
        wait_for_go();
    prepare();
    outcomes = zeroed(flags.threads * sizeof *outcomes);
    CHECK(pthread_barrier_init(&start_line, NULL, flags.threads));
    do {
        run_on_threads(flags.threads, run_loop);
        report();
    } while (flags.repeat && skip_input_line());
    sleep_us(1000 * flags.linger_ms);
}
