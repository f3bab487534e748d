// `throws` unwinds through the driver's launch functions. A return probe on one hides the caller
// from the unwinder, and the program then aborts although it has a handler.
#include <atomic>
#include <stdexcept>
#include <unistd.h>

extern "C" {
#include "api/driver.h"
#include "common/program.h"
}

namespace {

CommonFlags flags = {1, 100, false, 0};
Context context;
Function kernel;
std::atomic<unsigned long> launches, caught;

template <typename Launch> void catch_from(Launch launch) {
    launches++;
    try {
        launch();
    } catch (const std::runtime_error &) {
        caught++;
    }
}

void work(int) {
    CHECK(cuCtxSetCurrent(context));
    const DriverLaunchConfig config = {{1, 1, 1}, {32, 1, 1}, 0, nullptr, nullptr, 0};
    for (int round = 0; round < flags.rounds; round++) {
        catch_from([] { cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr, nullptr); });
        catch_from([] { cuLaunchCooperativeKernel(kernel, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr); });
        catch_from([&] { cuLaunchKernelEx(&config, kernel, nullptr, nullptr); });
    }
}

} // namespace

int main(int argc, char **argv) {
    if (parse_common_flags(argc, argv, &flags) != argc)
        errx(2, "unexpected argument '%s'", argv[argc - 1]);
    if (flags.wait)
        wait_for_go();
    Module module;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, ""));
    CHECK(cuModuleGetFunction(&kernel, module, "_Z6throwsv"));
    simgpuSetLaunchHook([] { throw std::runtime_error("thrown inside a launch"); });

    run_on_threads(flags.threads, work);
    printf("{\"pid\":%d,\"launches\":%lu,\"caught\":%lu}\n", getpid(), launches.load(),
           caught.load());
    fflush(stdout);
    sleep_us(1000 * flags.linger_ms);
    return caught != launches;
}
