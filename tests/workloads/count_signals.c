// Writes "signal N" to standard error for each signal that it gets, until it has read a line.

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void report(int number) {
    char line[] = "signal 00\n";
    line[7] = number < 10 ? '0' + number : '0' + number / 10;
    line[8] = number < 10 ? ' ' : '0' + number % 10;
    if (write(STDERR_FILENO, line, sizeof line - 1) < 0) _exit(1);
}

int main(void) {
    struct sigaction action = {.sa_handler = report};
    for (int number = 1; number <= SIGRTMAX; number++) {
        if (number != SIGWINCH && number != SIGCONT) sigaction(number, &action, NULL);
    }
    fputs("ready\n", stderr);
    char byte;
    while (read(STDIN_FILENO, &byte, 1) < 0 && errno == EINTR) {}
    return 0;
}
