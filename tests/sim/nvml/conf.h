// $SIMGPU_DIR/nvml.conf, by which a test steers NVML while it runs. See sim/README.md.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { ANY_DEVICE = -1 };

typedef enum { FAIL, HANG, DELAY, LOST, XID, ECC, MIG, PIDS, SET, FIELD, PROCESS } Verb;

typedef struct {
    Verb verb;
    int device;
    char name[64];
    uint64_t value, second_value;
} Rule;

typedef struct {
    int count;
    Rule rules[256];
} Conf;

// The calling thread's copy, as of its last `reload_conf`.
extern _Thread_local Conf conf;
void reload_conf(void);

#define EACH_RULE(rule) for (const Rule *rule = conf.rules; rule < conf.rules + conf.count; rule++)

// The last rule that applies, or NULL. A NULL `name` matches any. A rule's name also matches
// `name` with a version suffix, and `*` matches all.
const Rule *find_rule(Verb verb, const char *name, int device);
