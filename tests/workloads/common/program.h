// Small things that every workload needs.
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "api/types.h"
#include "core/util.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

// Ends the program unless `call` returns `wanted`: a tally must not outlive a surprise.
#define EXPECT(wanted, call) expect(wanted, call, #call, __FILE__, __LINE__)
#define CHECK(call) expect(SUCCESS, call, #call, __FILE__, __LINE__)
void expect(int wanted, int result, const char *call, const char *file, int line);

// A whole number, which K, M, G or T may follow for a power of 1024.
uint64_t parse_number(const char *text);
// A number that is not negative, and may have a fraction.
double parse_decimal(const char *text);
// The index of `word` in `choices`, which are separated by `|`.
int parse_choice(const char *word, const char *choices);
void print_json_string(const char *text);
// Returns false at the end of input.
bool skip_input_line(void);
// Prints `ready` on stderr, then blocks until stdin gives a line or ends.
void wait_for_go(void);
// Runs `work` on `count` new threads, numbered from 0, and waits for them all.
void run_on_threads(int count, void (*work)(int index));

typedef struct {
    int threads, rounds;
    bool wait;
    uint64_t linger_ms;
} CommonFlags;

// Overrides the defaults in `flags`, and returns the index of the first other argument.
int parse_common_flags(int argc, char **argv, CommonFlags *flags);
