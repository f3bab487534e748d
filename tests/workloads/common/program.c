#include "common/program.h"

#include <getopt.h>
#include <math.h>
#include <string.h>

void expect(int wanted, int result, const char *call, const char *file, int line) {
    if (result != wanted)
        errx(1, "%s:%d: %s returned %d, not %d", file, line, call, result, wanted);
}

uint64_t parse_number(const char *text) {
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    static const char UNITS[] = "KMGT";
    const char *unit = *end && !end[1] ? strchr(UNITS, *end) : NULL;
    int shift = unit ? 10 * (unit - UNITS + 1) : 0;
    if (end == text || (*end && !unit) || *text == '-' || errno || value > UINT64_MAX >> shift)
        errx(2, "'%s' is not a whole number", text);
    return value << shift;
}

double parse_decimal(const char *text) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value) || value < 0)
        errx(2, "'%s' is not a number of 0 or more", text);
    return value;
}

int parse_choice(const char *word, const char *choices) {
    const char *rest = choices;
    for (int index = 0; *rest; index++) {
        size_t length = strcspn(rest, "|");
        if (strlen(word) == length && memcmp(word, rest, length) == 0)
            return index;
        rest += length + (rest[length] == '|');
    }
    errx(2, "'%s' is not one of %s", word, choices);
}

void print_json_string(const char *text) {
    putchar('"');
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++)
        printf(*byte < ' ' || *byte == '"' || *byte == '\\' ? "\\u%04x" : "%c", *byte);
    putchar('"');
}

bool skip_input_line(void) {
    int character;
    while ((character = getchar()) != '\n' && character != EOF) {}
    return character != EOF;
}

void wait_for_go(void) {
    fputs("ready\n", stderr);
    skip_input_line();
}

typedef struct {
    pthread_t thread;
    void (*work)(int index);
    int index;
} Job;

static void *run_job(void *argument) {
    Job *job = argument;
    job->work(job->index);
    return NULL;
}

void run_on_threads(int count, void (*work)(int index)) {
    Job *jobs = zeroed(count * sizeof *jobs);
    for (int i = 0; i < count; i++) {
        jobs[i] = (Job){.work = work, .index = i};
        CHECK(pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i]));
    }
    for (int i = 0; i < count; i++)
        CHECK(pthread_join(jobs[i].thread, NULL));
    free(jobs);
}

int parse_common_flags(int argc, char **argv, CommonFlags *flags) {
    static const struct option OPTIONS[] = {
        {"threads", required_argument, NULL, 't'},
        {"rounds", required_argument, NULL, 'r'},
        {"wait", no_argument, NULL, 'w'},
        {"linger", required_argument, NULL, 'l'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        switch (option) {
        case 't':
            flags->threads = parse_number(optarg);
            break;
        case 'r':
            flags->rounds = parse_number(optarg);
            break;
        case 'w':
            flags->wait = true;
            break;
        case 'l':
            flags->linger_ms = parse_number(optarg);
            break;
        default:
            errx(2, "flags: --threads N, --rounds N, --wait, --linger MS");
        }
    }
    if (flags->threads < 1)
        errx(2, "--threads must be at least 1");
    return optind;
}
