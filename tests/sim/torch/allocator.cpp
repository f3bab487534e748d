// A stand-in for PyTorch's libc10: a caching allocator over the driver, and one over malloc, that
// report through the real functions' names. Programs call `tensor_new` and `tensor_free`.
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <vector>

extern "C" {
#include "api/driver.h"
}

// They do nothing while no profiler runs, and start as the real ones do.
#ifdef __x86_64__
#define BODY "mov 0(%rip), %rax; push %r14; pop %r14; ret"
#else
#define BODY "ret"
#endif
#define REPORTER(name, symbol, ...) \
    asm(".pushsection .text; .globl " symbol "; .type " symbol ", %function\n" symbol \
        ": .cfi_startproc; " BODY "; .cfi_endproc; .size " symbol ", . - " symbol "; .popsection"); \
    extern "C" void name(__VA_ARGS__) asm(symbol)

REPORTER(report, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", void *, int64_t, size_t,
         size_t, uint16_t);
REPORTER(report_oom, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", int64_t, size_t, size_t,
         uint16_t);
REPORTER(report_new, "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", void *, void *, size_t);
REPORTER(report_delete, "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", void *, void *);
REPORTER(report_host_oom, "_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm", void *, size_t);

namespace {

const uint16_t CUDA_0 = 1;

std::mutex lock;
Context context;
std::unordered_map<void *, size_t> sizes;
std::unordered_map<size_t, std::vector<void *>> cache;
size_t allocated, reserved;

void *reserve(size_t bytes) {
    if (!context && (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0)))
        abort();
    void *block = nullptr;
    if (cuCtxSetCurrent(context) || cuMemAlloc_v2(&block, bytes))
        return nullptr;
    reserved += bytes;
    return block;
}

void empty_cache() {
    for (auto &[bytes, blocks] : cache)
        for (void *block : blocks) {
            cuMemFree_v2(block);
            reserved -= bytes;
        }
    cache.clear();
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null where PyTorch would raise OutOfMemoryError.
void *tensor_new(size_t bytes, int on_gpu) {
    void *block = nullptr;
    if (!on_gpu) {
        block = malloc(bytes);
        block ? report_new(nullptr, block, bytes) : report_host_oom(nullptr, bytes);
        return block;
    }
    std::lock_guard<std::mutex> guard(lock);
    if (auto &blocks = cache[bytes]; !blocks.empty()) {
        block = blocks.back();
        blocks.pop_back();
    } else if (!(block = reserve(bytes))) {
        empty_cache();
        block = reserve(bytes);
    }
    if (!block) {
        report_oom(bytes, allocated, reserved, CUDA_0);
        return nullptr;
    }
    sizes[block] = bytes;
    report(block, bytes, allocated += bytes, reserved, CUDA_0);
    return block;
}

void tensor_free(void *block, int on_gpu) {
    if (!on_gpu) {
        report_delete(nullptr, block);
        return free(block);
    }
    std::lock_guard<std::mutex> guard(lock);
    size_t bytes = sizes.at(block);
    cache[bytes].push_back(block);
    report(block, -(int64_t)bytes, allocated -= bytes, reserved, CUDA_0);
}

size_t tensors_allocated() { return allocated; }
size_t tensors_reserved() { return reserved; }
}
