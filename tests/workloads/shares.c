// Uses 3 s of CPU time: 70% in add_numbers, and 30% in the system calls of a second thread.

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

__attribute__((noipa)) static void add_numbers(void) {
    while (cpu_seconds() < 2.1) {
        for (volatile int i = 0; i < 100000; i++) {}
    }
}

__attribute__((noipa)) static void *read_zeros(void *unused) {
    static char buffer[16 << 20];
    pthread_setname_np(pthread_self(), "reader");
    int zeros = open("/dev/zero", O_RDONLY);
    while (cpu_seconds() < 0.9) {
        if (read(zeros, buffer, sizeof buffer) < 0) abort();
    }
    return unused;
}

int main(void) {
    pthread_t reader;
    usleep(300000);
    if (pthread_create(&reader, NULL, read_zeros, NULL) != 0) abort();
    add_numbers();
    return pthread_join(reader, NULL);
}
