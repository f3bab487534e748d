// Commands for time, the standard streams, host memory and files.
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "script/script.h"

static void sleep_for(Runner *runner UNUSED, const Step *step) {
    sleep_us(step->operands[0].number / 1000);
}

// By the thread's CPU clock, so the CPU time used is known however busy the machine is.
static void spin(Runner *runner UNUSED, const Step *step) {
    uint64_t end = clock_ns(CLOCK_THREAD_CPUTIME_ID) + step->operands[0].number;
    while (clock_ns(CLOCK_THREAD_CPUTIME_ID) < end)
        for (volatile int i = 0; i < 2000; i++) {}
}

static void wait_for_line(Runner *runner UNUSED, const Step *step UNUSED) { skip_input_line(); }

static void announce_and_wait(Runner *runner UNUSED, const Step *step UNUSED) { wait_for_go(); }

static void print(Runner *runner UNUSED, const Step *step) { puts(step->operands[0].text); }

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

static void map_file(Runner *runner UNUSED, const Step *step) {
    int file = open_file(step, O_RDONLY);
    size_t bytes = lseek(file, 0, SEEK_END), page = getpagesize();
    char *start = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
    if (start == MAP_FAILED)
        err(1, "map %s", step->operands[0].text);
    close(file);
    bool random = step->operands[1].number;
    if (random)
        madvise(start, bytes, MADV_RANDOM); // no readahead: one major fault for each cold page
    for (size_t offset = 0; offset < bytes; offset += page)
        ((volatile char *)start)[offset];
}

static void read_file(Runner *runner UNUSED, const Step *step) {
    int file = open_file(step, O_RDONLY);
    char buffer[64 * KIB];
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
    {"sleep MS", sleep_for, false},
    {"spin MS", spin, false},
    {"wait", wait_for_line, false},
    {"ready", announce_and_wait, false},
    {"print TEXT", print, false},
    {"pid", print_ids, false},
    {"touch SIZE", touch, false},
    {"map FILE [ahead|random]", map_file, false},
    {"read FILE", read_file, false},
    {"write FILE [SIZE]", write_file, false},
    {"evict FILE", evict_file, false},
    {0},
};
