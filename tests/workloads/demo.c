// `demo` is eight seconds in the shape of a training job that leaks, and then runs out of memory.
// Nothing is learnt: every kernel only scales one buffer into another.
//
// A real GPU may have other users, so the leak is modest, and what fails is one request that could
// never fit. `--until-full`, for a small simulated GPU, goes on until the leak itself ends the job.
#include "common/library.h"
#include "common/program.h"

enum { STEPS = 160, STEP_MS = 50, LAYERS = 6, EVALUATE_EVERY = 20, THREADS_PER_BLOCK = 256 };
// 660 MiB at the peak, of which 320 have leaked.
static const size_t BATCH_BYTES = 4 * MIB, LAYER_BYTES = 8 * MIB, ACTIVATION_BYTES = 16 * MIB,
                    EVALUATION_BYTES = 96 * MIB, OUTPUT_BYTES = 2 * MIB;
// With less than this free, the demo could be what makes another job fail.
static const size_t ROOM_BYTES = 2048 * MIB;

// Each is `void demo::NAME(const float *in, float *out, int count)`.
#define KERNELS(ROW) \
    ROW(LINEAR, "_ZN4demo14linear_forwardEPKfPfi") \
    ROW(GELU, "_ZN4demo4geluEPKfPfi") \
    ROW(LOSS, "_ZN4demo13cross_entropyEPKfPfi") \
    ROW(BACKWARD, "_ZN4demo15linear_backwardEPKfPfi") \
    ROW(ADAM, "_ZN4demo11adam_updateEPKfPfi")

#define PTX_ROW(constant, symbol) \
    ".visible .entry " symbol "(.param .u64 in, .param .u64 out, .param .u32 count) {\n" \
    "  .reg .pred %past; .reg .u32 %block, %width, %index, %count;\n" \
    "  .reg .u64 %from, %to; .reg .f32 %value;\n" \
    "  mov.u32 %block, %ctaid.x; mov.u32 %width, %ntid.x; mov.u32 %index, %tid.x;\n" \
    "  mad.lo.u32 %index, %block, %width, %index;\n" \
    "  ld.param.u32 %count, [count]; setp.ge.u32 %past, %index, %count; @%past ret;\n" \
    "  ld.param.u64 %from, [in]; mad.wide.u32 %from, %index, 4, %from;\n" \
    "  ld.param.u64 %to, [out]; mad.wide.u32 %to, %index, 4, %to;\n" \
    "  ld.f32 %value, [%from]; mul.f32 %value, %value, 0.5; st.f32 [%to], %value;\n" \
    "  ret;\n" \
    "}\n"
#define CONSTANT_ROW(constant, symbol) constant,
#define SYMBOL_ROW(constant, symbol) symbol,

typedef enum { KERNELS(CONSTANT_ROW) KERNEL_COUNT } Kernel;
static const char *const SYMBOLS[] = {KERNELS(SYMBOL_ROW)};
static const char PTX[] = ".version 6.0\n.target sm_50\n.address_size 64\n" KERNELS(PTX_ROW);

static Driver cu;
static Stream stream;
static Function functions[KERNEL_COUNT];
static struct {
    void *weights, *gradients, *moments;
} layers[LAYERS];
static void *host_batch, *batch;

// Exits with ENOMEM, which tells the planned end from any other failure.
static void check_allocation(int result, size_t bytes) {
    if (result == OUT_OF_MEMORY)
        errx(ENOMEM, "out of GPU memory, asking for %zu MiB", bytes / MIB);
    CHECK(result);
}

// A macro, and its callers are not inlined, so that each allocation has its own line and function.
#define ALLOCATE(bytes) \
    ({ \
        void *address; \
        check_allocation(cu.cuMemAlloc_v2(&address, bytes), bytes); \
        address; \
    })
#define NAMED __attribute__((noinline))

static void launch(Kernel kernel, void *in, void *out, size_t bytes) {
    int count = bytes / sizeof(float);
    void *arguments[] = {&in, &out, &count};
    CHECK(cu.cuLaunchKernel(functions[kernel], count / THREADS_PER_BLOCK, 1, 1, THREADS_PER_BLOCK,
                            1, 1, 0, stream, arguments, NULL));
}

static void start_gpu(void) {
    cu = open_driver(DEFAULT_DRIVER);
    Context context;
    Module module;
    CHECK(cu.cuInit(0));
    CHECK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cu.cuCtxSetCurrent(context));
    CHECK(cu.cuStreamCreate(&stream, 0));
    CHECK(cu.cuModuleLoadData(&module, PTX));
    for (Kernel kernel = 0; kernel < KERNEL_COUNT; kernel++)
        CHECK(cu.cuModuleGetFunction(&functions[kernel], module, SYMBOLS[kernel]));
}

NAMED static void load_model(void) {
    void *checkpoint = memset(zeroed(LAYER_BYTES), 0x3c, LAYER_BYTES);
    for (int i = 0; i < LAYERS; i++) {
        layers[i].weights = ALLOCATE(LAYER_BYTES);
        layers[i].gradients = ALLOCATE(LAYER_BYTES);
        layers[i].moments = ALLOCATE(LAYER_BYTES);
        CHECK(cu.cuMemcpyHtoD_v2(layers[i].weights, checkpoint, LAYER_BYTES));
    }
    free(checkpoint);
    CHECK(cu.cuMemHostAlloc(&host_batch, BATCH_BYTES, 0));
    batch = ALLOCATE(BATCH_BYTES);
}

NAMED static void train_step(int step) {
    // Stands for the time that real kernels take. The rest of a step goes on waiting for data.
    const uint64_t layer_us = 1000 * STEP_MS / (3 * LAYERS);
    void *activations[LAYERS];
    memset(host_batch, step, BATCH_BYTES);
    CHECK(cu.cuMemcpyHtoDAsync_v2(batch, host_batch, BATCH_BYTES, stream));
    for (int i = 0; i < LAYERS; i++) {
        activations[i] = ALLOCATE(ACTIVATION_BYTES);
        launch(LINEAR, layers[i].weights, activations[i], LAYER_BYTES);
        launch(GELU, activations[i], activations[i], ACTIVATION_BYTES);
        sleep_us(layer_us);
    }
    launch(LOSS, activations[LAYERS - 1], batch, BATCH_BYTES);
    for (int i = LAYERS - 1; i >= 0; i--) {
        launch(BACKWARD, activations[i], layers[i].gradients, LAYER_BYTES);
        launch(ADAM, layers[i].gradients, layers[i].moments, LAYER_BYTES);
        sleep_us(layer_us);
    }
    CHECK(cu.cuMemcpyDtoHAsync_v2(host_batch, batch, sizeof(float), stream));
    CHECK(cu.cuStreamSynchronize(stream));
    for (int i = 0; i < LAYERS; i++)
        CHECK(cu.cuMemFree_v2(activations[i]));
}

// Needs more than a training step, so the memory peaks here.
NAMED static void evaluate(void) {
    void *logits = ALLOCATE(EVALUATION_BYTES), *scores = ALLOCATE(EVALUATION_BYTES);
    for (int i = 0; i < LAYERS; i++)
        launch(LINEAR, layers[i].weights, logits, LAYER_BYTES);
    launch(LOSS, logits, scores, EVALUATION_BYTES);
    CHECK(cu.cuCtxSynchronize());
    CHECK(cu.cuMemcpyDtoH_v2(host_batch, scores, BATCH_BYTES));
    CHECK(cu.cuMemFree_v2(scores));
    CHECK(cu.cuMemFree_v2(logits));
}

// The bug: a copy of each step's output is made for the log, and never freed.
NAMED static void log_output(void) {
    void *output = ALLOCATE(OUTPUT_BYTES); // LEAK
    CHECK(cu.cuMemcpyDtoD_v2(output, batch, OUTPUT_BYTES));
}

// Larger than the device, so it is refused whatever other jobs hold or free meanwhile.
NAMED static void ask_for_too_much(size_t total_bytes) {
    CHECK(cu.cuMemFree_v2(ALLOCATE(2 * total_bytes)));
    errx(1, "this driver hands out more memory than the GPU has, so there is no OOM to show");
}

int main(int argc, char **argv) {
    bool until_full = argc == 2 && strcmp(argv[1], "--until-full") == 0;
    if (argc > 1 && !until_full)
        errx(2, "usage: demo [--until-full]");
    setvbuf(stdout, NULL, _IOLBF, 0);
    start_gpu();
    size_t free_bytes, total_bytes;
    CHECK(cu.cuMemGetInfo_v2(&free_bytes, &total_bytes));
    if (!until_full && free_bytes < ROOM_BYTES)
        errx(1, "GPU 0 has %zu MiB free, and the demo wants %zu; choose another with "
                "CUDA_VISIBLE_DEVICES", free_bytes / MIB, ROOM_BYTES / MIB);
    load_model();
    printf("demo: training %d layers\n", LAYERS);
    uint64_t start_us = clock_ns(CLOCK_MONOTONIC) / 1000;
    for (int step = 1; until_full || step <= STEPS; step++) {
        train_step(step);
        log_output();
        if (step % EVALUATE_EVERY == 0) {
            evaluate();
            printf("demo: step %d, evaluated\n", step);
        }
        uint64_t due_us = start_us + 1000 * STEP_MS * step;
        uint64_t now_us = clock_ns(CLOCK_MONOTONIC) / 1000;
        sleep_us(due_us > now_us ? due_us - now_us : 0);
    }
    ask_for_too_much(total_bytes);
}
