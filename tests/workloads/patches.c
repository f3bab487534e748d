// `patches` writes a jump over the start of driver functions, as UCX does. Each argument is a step.
#include <dlfcn.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/driver.h"
#include "common/program.h"

// The compare and the branch with which each simulated export starts.
enum { PATCH_BYTES = 12, BREAKPOINT = 0xcc, BRANCH_AT = 10, CALLS = 5 };

static unsigned char *find(const char *name) {
    unsigned char *code = dlsym(RTLD_DEFAULT, name);
    if (!code)
        errx(2, "there is no %s", name);
    return code;
}

// The jump leads straight back to the first instruction that it does not cover.
static void patch(const char *name, bool minds_breakpoints) {
    unsigned char *code = find(name), *rest = code + PATCH_BYTES;
    if (minds_breakpoints && (code[0] == BREAKPOINT || code[BRANCH_AT] == BREAKPOINT))
        errx(22, "cannot move the breakpoint in %s", name);
    unsigned char jump[PATCH_BYTES] = {0x48, 0xb8, [10] = 0xff, 0xe0}; // mov rax, REST; jmp rax
    memcpy(jump + 2, &rest, sizeof rest);
    size_t page_bytes = getpagesize();
    void *page = (void *)((uintptr_t)code & -page_bytes);
    CHECK(mprotect(page, 2 * page_bytes, PROT_READ | PROT_WRITE | PROT_EXEC));
    memcpy(code, jump, sizeof jump);
    CHECK(mprotect(page, 2 * page_bytes, PROT_READ | PROT_EXEC));
}

// Five allocations, frees, launches and syncs.
static void work(void) {
    Context context;
    Module module;
    Function kernel;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, ""));
    CHECK(cuModuleGetFunction(&kernel, module, "_Z7patchedv"));
    for (int call = 0; call < CALLS; call++) {
        void *block;
        CHECK(cuMemAlloc_v2(&block, 1 << 20));
        CHECK(cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, NULL, NULL, NULL));
        CHECK(cuCtxSynchronize());
        CHECK(cuMemFree_v2(block));
    }
}

int main(int argc, char **argv) {
    for (char **step = argv + 1; step < argv + argc; step++) {
        if (strcmp(*step, "ready") == 0)
            wait_for_go();
        else if (strcmp(*step, "work") == 0)
            work();
        else if (strncmp(*step, "hook:", 5) == 0)
            patch(*step + 5, true);
        else if (strncmp(*step, "overwrite:", 10) == 0)
            patch(*step + 10, false);
        else if (strncmp(*step, "address:", 8) == 0)
            fprintf(stderr, "address %" PRIuPTR "\n", (uintptr_t)find(*step + 8));
        else if (**step != '/')
            errx(2, "steps: ready, work, hook:NAME, overwrite:NAME, address:NAME, /ANY/PATH");
    }
}
