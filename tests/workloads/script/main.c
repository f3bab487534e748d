#include "script/script.h"

int main(int argc UNUSED, char **argv) {
    // Tests wait for these lines through a pipe, and a fork must not inherit half of one.
    setvbuf(stdout, NULL, _IOLBF, 0);
    // Unbuffered, so that `wait` leaves later lines to a child or to the program it execs.
    setvbuf(stdin, NULL, _IONBF, 0);
    run_to_end(&(Runner){.settings.random_state = (uint32_t)atoi(getenv("RANK") ?: "0")},
               parse_script(argv + 1));
}
