#include "core/failures.h"

#include <err.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RULES = 32 };

static struct Rule {
    char symbol[128];
    int code;
    unsigned long nth; // 0 for every call
    atomic_ulong calls;
} rules[MAX_RULES];
static int rule_count;

__attribute__((constructor)) static void read_rules(void) {
    const char *text = getenv("SIMGPU_FAIL");
    while (text && *text) {
        struct Rule *rule = &rules[rule_count];
        if (rule_count++ == MAX_RULES ||
            sscanf(text, "%127[^:,]:%d:%lu", rule->symbol, &rule->code, &rule->nth) < 2)
            errx(2, "SIMGPU_FAIL: want up to %d of name:code[:nth], got '%s'", MAX_RULES, text);
        text += strcspn(text, ",");
        text += *text == ',';
    }
}

int injected_failure(const char *symbol) {
    int code = 0;
    for (struct Rule *rule = rules; rule < rules + rule_count; rule++)
        if (strcmp(rule->symbol, symbol) == 0 && (++rule->calls == rule->nth || rule->nth == 0))
            code = rule->code;
    return code;
}
