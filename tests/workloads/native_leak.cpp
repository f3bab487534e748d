// `native-leak` is a C++ program without frame pointers that leaks device memory from one line,
// beside larger buffers that it gives back. It ends when the device is full.
#include <cstdio>
#include <unistd.h>

extern "C" {
#include "api/driver.h"
}

namespace solver {

__attribute__((noinline)) bool step() {
    void *scratch = nullptr;
    if (cuMemAlloc_v2(&scratch, 8 << 20)) // INNOCENT
        return false;
    usleep(20000);
    return cuMemFree_v2(scratch) == 0;
}

__attribute__((noinline)) bool remember() {
    void *snapshot = nullptr;
    return cuMemAlloc_v2(&snapshot, 16 << 20) == 0; // LEAK
}

} // namespace solver

int main() {
    Context context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 2;
    while (solver::step() && solver::remember()) {
    }
    fputs("native-leak: out of memory\n", stderr);
    return 1;
}
