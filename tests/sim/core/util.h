#pragma once

#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define UNUSED __attribute__((unused))

// Returns the call's code from the enclosing function, unless it is 0, which is success.
#define TRY(call) \
    do { \
        int failure = (call); \
        if (failure) \
            return failure; \
    } while (0)

static inline uint64_t env_number(const char *name, uint64_t fallback) {
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *end;
    uint64_t value = strtoull(text, &end, 0);
    if (*end)
        errx(2, "%s: '%s' is not a number", name, text);
    return value;
}

static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static inline void sleep_us(uint64_t microseconds) {
    struct timespec left = {(time_t)(microseconds / 1000000), (long)(microseconds % 1000000 * 1000)};
    while (microseconds && nanosleep(&left, &left) != 0 && errno == EINTR) {}
}

// SplitMix64.
static inline uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        err(1, "calloc");
    return memory;
}

static inline void unlock_on_exit(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

// Holds `mutex` until the end of the enclosing block.
#define HOLD(mutex) \
    pthread_mutex_t *held __attribute__((cleanup(unlock_on_exit))) = (mutex); \
    pthread_mutex_lock(held)
