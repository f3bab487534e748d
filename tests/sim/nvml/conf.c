// A bad line is reported and skipped. This code runs inside the observer, which it must not end.
#include "nvml/conf.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/machine.h"
#include "core/util.h"
#include "nvml/readings.h"

_Thread_local Conf conf;

// Operands: n is the name, v and w the values, d the device, and D a device that may be left out.
static const struct {
    const char *word, *operands;
} SYNTAX[] = {
    [FAIL] = {"fail", "nvD"},   [HANG] = {"hang", "nD"},        [DELAY] = {"delay", "nvD"},
    [LOST] = {"lost", "d"},     [XID] = {"xid", "dv"},          [ECC] = {"ecc", "dn"},
    [MIG] = {"mig", "dv"},      [PIDS] = {"pids", "n"},         [SET] = {"set", "nvD"},
    [FIELD] = {"field", "nvD"}, [PROCESS] = {"process", "dvw"},
};

static bool parse_operand(char type, const char *word, Rule *rule) {
    if (!word)
        return type == 'D';
    if (type == 'n')
        return snprintf(rule->name, sizeof rule->name, "%s", word) < (int)sizeof rule->name;
    char *end;
    uint64_t number = strtoull(word, &end, 0);
    if (type == 'v')
        rule->value = number;
    else if (type == 'w')
        rule->second_value = number;
    else if (number < MAX_DEVICES)
        rule->device = number;
    else
        return false;
    return !*end;
}

static bool is_one_of(const char *name, const char *const *choices) {
    while (*choices && strcmp(*choices, name) != 0)
        choices++;
    return *choices;
}

#define ONE_OF(name, ...) is_one_of(name, (const char *const[]){__VA_ARGS__ NULL})
#define READING_NAME(name, ...) #name,

static bool makes_sense(const Rule *rule) {
    switch (rule->verb) {
    case ECC:
        return ONE_OF(rule->name, "single", "double", );
    case PIDS:
        return ONE_OF(rule->name, "host", "own", "alternate", "hidden", );
    case SET:
        return ONE_OF(rule->name, READINGS(READING_NAME));
    default:
        return true;
    }
}

static bool parse_rule(char *line, Rule *rule) {
    static const char BLANKS[] = " \t";
    char *rest;
    const char *word = strtok_r(line, BLANKS, &rest);
    *rule = (Rule){.device = ANY_DEVICE};
    while (strcmp(SYNTAX[rule->verb].word, word) != 0)
        if (++rule->verb == LENGTH(SYNTAX))
            return false;
    for (const char *type = SYNTAX[rule->verb].operands; *type; type++)
        if (!parse_operand(*type, strtok_r(NULL, BLANKS, &rest), rule))
            return false;
    return !strtok_r(NULL, BLANKS, &rest) && makes_sense(rule);
}

void reload_conf(void) {
    static atomic_flag reported = ATOMIC_FLAG_INIT;
    conf.count = 0;
    const char *directory = getenv("SIMGPU_DIR");
    if (!directory || !*directory)
        return;
    char path[PATH_MAX], line[256];
    snprintf(path, sizeof path, "%s/nvml.conf", directory);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (int number = 1; fgets(line, sizeof line, file); number++) {
        line[strcspn(line, "#\n")] = 0;
        if (!line[strspn(line, " \t")])
            continue;
        if (conf.count < (int)LENGTH(conf.rules) && parse_rule(line, &conf.rules[conf.count]))
            conf.count++;
        else if (!atomic_flag_test_and_set(&reported))
            warnx("%s:%d: not understood, and skipped", path, number);
    }
    fclose(file);
}

static bool name_matches(const char *pattern, const char *name) {
    size_t length = strlen(pattern);
    return strcmp(pattern, "*") == 0 || (strncmp(pattern, name, length) == 0 &&
                                         (!name[length] || strncmp(name + length, "_v", 2) == 0));
}

const Rule *find_rule(Verb verb, const char *name, int device) {
    const Rule *found = NULL;
    EACH_RULE(rule)
        if (rule->verb == verb && (rule->device == ANY_DEVICE || rule->device == device) &&
            (!name || name_matches(rule->name, name)))
            found = rule;
    return found;
}
