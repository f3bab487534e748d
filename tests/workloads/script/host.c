// Commands for time, the standard streams, host memory and files.
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "script/script.h"

// The first operand, or with a second, a random time between the two.
static uint64_t draw_ns(Runner *runner, const Step *step) {
    uint64_t least = step->operands[0].number, most = step->operands[1].number;
    return most > least ? least + next_random(&runner->settings.random_state) % (most - least) : least;
}

static void seed(Runner *runner, const Step *step) {
    runner->settings.random_state = step->operands[0].number;
}

static void sleep_for(Runner *runner, const Step *step) { sleep_us(draw_ns(runner, step) / 1000); }

// By the thread's CPU clock, so the CPU time used is known however busy the machine is.
static void spin(Runner *runner, const Step *step) {
    uint64_t end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + draw_ns(runner, step);
    while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end)
        for (volatile int i = 0; i < 2000; i++) {}
}

static void wait_for_line(Runner *runner UNUSED, const Step *step UNUSED) { skip_input_line(); }

static void announce_and_wait(Runner *runner UNUSED, const Step *step UNUSED) { wait_for_go(); }

static void print(Runner *runner UNUSED, const Step *step) { puts(step->operands[0].text); }

// As a real job does, it marks nothing when nobody is watching.
static void mark(Runner *runner, const Step *step) {
    const char *path = getenv("STORMLOG_MARKERS"), *text = step->operands[0].text;
    if (!path)
        return;
    FILE *file = fopen(path, "ae");
    if (!file)
        err(1, "mark: %s", path);
    for (const char *field; (field = strstr(text, "%i")); text = field + 2)
        fprintf(file, "%.*s%" PRIu64, (int)(field - text), text, runner->settings.round);
    fprintf(file, "%s\n", text);
    fclose(file);
}

static void print_ids(Runner *runner UNUSED, const Step *step UNUSED) {
    printf("{\"pid\":%d,\"tid\":%ld}\n", getpid(), syscall(SYS_gettid));
}

static void touch(Runner *runner UNUSED, const Step *step) {
    size_t bytes = step->operands[0].number, page = getpagesize();
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        err(1, "touch %zu", bytes);
    madvise(start, bytes, MADV_NOHUGEPAGE); // one fault for each page
    for (size_t offset = 0; offset < bytes; offset += page)
        ((volatile char *)start)[offset] = 1;
}

static int open_file(const Step *step, int flags) {
    int file = open(step->operands[0].text, flags | O_CLOEXEC, 0644);
    if (file < 0)
        err(1, "%s", step->operands[0].text);
    return file;
}

typedef struct Mapping {
    const char *path;
    const volatile char *start;
    size_t bytes;
    struct Mapping *older;
} Mapping;

// A file is mapped once, so that a loop goes over the same pages, as a model's decoding does.
static Mapping *mapping_of(const Step *step) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Mapping *newest;
    HOLD(&lock);
    for (Mapping *mapping = newest; mapping; mapping = mapping->older)
        if (strcmp(mapping->path, step->operands[0].text) == 0)
            return mapping;
    int file = open_file(step, O_RDONLY);
    size_t bytes = lseek(file, 0, SEEK_END);
    char *start = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED)
        err(1, "map %s", step->operands[0].text);
    close(file);
    bool random = step->operands[1].number;
    if (random)
        madvise(start, bytes, MADV_RANDOM); // no readahead: one major fault for each cold page
    Mapping *mapping = zeroed(sizeof *mapping);
    *mapping = (Mapping){step->operands[0].text, start, bytes, newest};
    return newest = mapping;
}

static void map_file(Runner *runner UNUSED, const Step *step) {
    const Mapping *mapping = mapping_of(step);
    for (size_t offset = 0, page = getpagesize(); offset < mapping->bytes; offset += page)
        mapping->start[offset];
}

static void read_file(Runner *runner UNUSED, const Step *step) {
    bool direct = step->operands[1].number;
    int file = open_file(step, O_RDONLY | (direct ? O_DIRECT : 0));
    _Alignas(4 * KIB) char buffer[64 * KIB];
    for (ssize_t got; (got = read(file, buffer, sizeof buffer));)
        if (got < 0)
            err(1, "read %s", step->operands[0].text);
    close(file);
}

static void write_file(Runner *runner UNUSED, const Step *step) {
    int file = open_file(step, O_WRONLY | O_CREAT | O_TRUNC);
    uint64_t buffer[8 * KIB], noise = 1;
    for (size_t left = number_or(step->operands[1], MIB); left;) {
        // Noise, which a file system cannot compress or leave as a hole.
        for (size_t i = 0; i < LENGTH(buffer); i++)
            buffer[i] = noise = noise * 6364136223846793005 + 1442695040888963407;
        ssize_t written = write(file, buffer, left < sizeof buffer ? left : sizeof buffer);
        if (written < 0)
            err(1, "write %s", step->operands[0].text);
        left -= written;
    }
    fsync(file);
    close(file);
}

static void evict_file(Runner *runner UNUSED, const Step *step) {
    int file = open_file(step, O_RDONLY);
    fdatasync(file); // dirty pages would stay
    CHECK(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED));
    close(file);
}

const Command HOST_COMMANDS[] = {
    {"sleep MS [MS]", sleep_for, false},
    {"spin MS [MS]", spin, false},
    {"seed N", seed, false},
    {"mark TEXT", mark, false},
    {"wait", wait_for_line, false},
    {"ready", announce_and_wait, false},
    {"print TEXT", print, false},
    {"pid", print_ids, false},
    {"touch SIZE", touch, false},
    {"map FILE [ahead|random]", map_file, false},
    {"read FILE [cached|direct]", read_file, false},
    {"write FILE [SIZE]", write_file, false},
    {"evict FILE", evict_file, false},
    {0},
};
