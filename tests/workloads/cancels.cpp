// `cancels LIBRARY FUNCTION` cancels a thread that waits in that sync with a mutex locked. A return
// probe hides the caller from the unwinder, which then skips its destructors.
//
// `cancels LIBRARY FUNCTION ROUNDS` only makes that many syncs.
#include <cstdlib>
#include <dlfcn.h>
#include <mutex>
#include <unistd.h>

extern "C" {
#include "api/types.h"
#include "common/program.h"
}

namespace {

void *library;
int (*synchronize)(void *);
std::mutex lock;

// HIP needs none of this.
void make_context_current() {
    auto init = (int (*)(unsigned))dlsym(library, "cuInit");
    auto retain = (int (*)(void **, int))dlsym(library, "cuDevicePrimaryCtxRetain");
    auto set_current = (int (*)(void *))dlsym(library, "cuCtxSetCurrent");
    void *context;
    if (init) {
        CHECK(init(0));
        CHECK(retain(&context, 0));
        CHECK(set_current(context));
    }
}

void *wait_with_lock(void *) {
    make_context_current();
    std::lock_guard<std::mutex> guard(lock);
    synchronize(nullptr);
    return nullptr;
}

} // namespace

int main(int argc, char **argv) {
    if (argc < 3 || !(library = dlopen(argv[1], RTLD_NOW)))
        errx(2, "usage: cancels LIBRARY FUNCTION [ROUNDS]");
    synchronize = (int (*)(void *))dlsym(library, argv[2]);
    if (argc > 3) {
        make_context_current();
        for (int round = atoi(argv[3]); round > 0; round--)
            CHECK(synchronize(nullptr));
        return 0;
    }
    pthread_t thread;
    void *result;
    pthread_create(&thread, nullptr, wait_with_lock, nullptr);
    wait_for_go();
    pthread_cancel(thread);
    pthread_join(thread, &result);
    printf("{\"cancelled\":%d,\"unlocked\":%d}\n", result == PTHREAD_CANCELED, lock.try_lock());
}
