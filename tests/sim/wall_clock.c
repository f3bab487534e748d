// Steps the wall clock of one program, so that no test has to set the machine's.

#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long step_seconds(void) {
    const char *path = getenv("WALL_CLOCK_FILE");
    int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0)
        return 0;
    char text[32] = {0};
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 ? atol(text) : 0;
}

__attribute__((visibility("default"))) int clock_gettime(clockid_t id, struct timespec *time) {
    long step = id == CLOCK_REALTIME ? step_seconds() : 0;
    int result = syscall(SYS_clock_gettime, id, time);
    if (result == 0)
        time->tv_sec += step;
    return result;
}
