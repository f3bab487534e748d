// Commands for control flow, threads and processes.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/tally.h"
#include "script/script.h"

void run_steps(Runner *runner, const Step *step) {
    for (; step; step = step->next)
        step->command->run(runner, step);
}

static void run_round(Runner *runner, const Step *step, uint64_t round) {
    uint64_t outer = runner->settings.round;
    runner->settings.round = round;
    run_steps(runner, step->body);
    runner->settings.round = outer;
}

static void repeat(Runner *runner, const Step *step) {
    for (uint64_t done = 0; done < number_or(step->operands[0], UINT64_MAX);)
        run_round(runner, step, ++done);
}

static void repeat_for(Runner *runner, const Step *step) {
    uint64_t end_ns = clock_ns(CLOCK_MONOTONIC) + step->operands[0].number;
    for (uint64_t done = 0; clock_ns(CLOCK_MONOTONIC) < end_ns;)
        run_round(runner, step, ++done);
}

static void remember(Runner *runner, Started details) {
    Started *started = zeroed(sizeof *started);
    *started = details;
    started->next = runner->started;
    runner->started = started;
}

static void reap(pid_t child) {
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
}

static void join(Runner *runner, const Step *step UNUSED) {
    for (Started *started; (started = runner->started); free(started)) {
        runner->started = started->next;
        if (started->child)
            reap(started->child);
        else
            CHECK(pthread_join(started->thread, NULL));
    }
}

void run_to_end(Runner *runner, const Step *steps) {
    run_steps(runner, steps);
    join(runner, NULL);
}

typedef struct {
    Runner runner;
    const Step *steps;
    bool outlives_parent;
    pthread_t parent;
} Thread;

static void *run_thread(void *argument) {
    Thread *thread = argument;
    if (thread->outlives_parent)
        CHECK(pthread_join(thread->parent, NULL));
    run_to_end(&thread->runner, thread->steps);
    free(thread);
    return NULL;
}

static pthread_t start_thread(Thread details) {
    Thread *thread = zeroed(sizeof *thread);
    *thread = details;
    pthread_t id;
    CHECK(pthread_create(&id, NULL, run_thread, thread));
    return id;
}

static void start_threads(Runner *runner, const Step *step) {
    Thread thread = {.runner.settings = runner->settings, .steps = step->body};
    for (uint64_t left = number_or(step->operands[0], 1); left; left--)
        remember(runner, (Started){.thread = start_thread(thread)});
}

static void leave_main(Runner *runner, const Step *step) {
    static pid_t last_heir_of;
    if (getpid() != syscall(SYS_gettid) && getpid() != last_heir_of)
        errx(2, "leave-main: this is not the main thread");
    last_heir_of = getpid();
    Runner heir = {.settings = runner->settings, .started = runner->started};
    start_thread((Thread){heir, step->next, .outlives_parent = true, .parent = pthread_self()});
    pthread_exit(NULL);
}

static pid_t fork_or_fail(void) {
    pid_t child = fork();
    if (child < 0)
        err(1, "fork");
    return child;
}

static void start_children(Runner *runner, const Step *step) {
    for (uint64_t left = number_or(step->operands[0], 1); left; left--) {
        pid_t child = fork_or_fail();
        if (!child) {
            tally_forget_parent();
            forget_parent_memory();
            run_to_end(&(Runner){.settings = runner->settings}, step->body);
            exit(0);
        }
        remember(runner, (Started){.child = child});
    }
}

// In small batches, so that children overlap but a long storm cannot use up the pids.
static void storm(Runner *runner UNUSED, const Step *step) {
    const char *program = step->operands[1].text;
    pid_t batch[8];
    for (uint64_t left = step->operands[0].number; left;) {
        size_t count = 0;
        for (; left && count < LENGTH(batch); left--) {
            if ((batch[count++] = fork_or_fail()))
                continue;
            if (program)
                execlp(program, program, NULL);
            _exit(program ? 127 : 0);
        }
        while (count)
            reap(batch[--count]);
    }
}

static void exec_program(Runner *runner UNUSED, const Step *step) {
    char *words = strdup(step->operands[0].text);
    char **arguments = zeroed((strlen(words) + 2) * sizeof *arguments);
    for (char **next = arguments; words; next++)
        *next = strsep(&words, " ");
    execvp(arguments[0], arguments);
    err(127, "exec %s", arguments[0]);
}

static void exec_self(Runner *runner UNUSED, const Step *step) {
    size_t count = step->body_end - step->body_start;
    char **arguments = zeroed((count + 2) * sizeof *arguments);
    // /proc/self/exe is gone once the main thread is, and would name the new process `exe`.
    arguments[0] = realpath("/proc/thread-self/exe", NULL);
    if (!arguments[0])
        err(127, "reexec: /proc/thread-self/exe");
    memcpy(arguments + 1, step->body_start, count * sizeof *arguments);
    execv(arguments[0], arguments);
    err(127, "reexec %s", arguments[0]);
}

// As a container's allow list from before 2024 does. The range holds uretprobe (335) and uprobe
// (336), and no call that a program makes itself.
static void filter_system_calls(Runner *runner UNUSED, const Step *step UNUSED) {
    enum { FIRST_UNKNOWN = 335, LAST_UNKNOWN = 423 };
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, FIRST_UNKNOWN, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, LAST_UNKNOWN, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {LENGTH(code), code};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) != 0)
        err(1, "seccomp");
}

static void set_name(Runner *runner UNUSED, const Step *step) {
    CHECK(prctl(PR_SET_NAME, step->operands[0].text));
}

static void exit_now(Runner *runner UNUSED, const Step *step) { exit(step->operands[0].number); }

static void kill_self(Runner *runner UNUSED, const Step *step) {
    // In the order of the choices in the command's usage.
    const int SIGNALS[] = {SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGABRT, SIGSEGV, SIGBUS, SIGSTOP};
    CHECK(raise(SIGNALS[step->operands[0].number]));
}

const Command PROCESS_COMMANDS[] = {
    {"repeat [N]", repeat, true},
    {"for MS", repeat_for, true},
    {"thread [N]", start_threads, true},
    {"fork [N]", start_children, true},
    {"reexec", exec_self, true},
    {"join", join, false},
    {"leave-main", leave_main, false},
    {"storm N [PROGRAM]", storm, false},
    {"exec TEXT", exec_program, false},
    {"seccomp", filter_system_calls, false},
    {"name TEXT", set_name, false},
    {"exit CODE", exit_now, false},
    {"kill KILL|TERM|INT|HUP|ABRT|SEGV|BUS|STOP", kill_self, false},
    {0},
};
