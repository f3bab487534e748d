// known-runtime: every form of every call of the CUDA runtime.
#include "known/runtimes.h"

static Function handles[KERNEL_COUNT];

void load_api(void) { api = (Api){RUNTIME_FIELDS(cuda)}; }

void start_api(void) {
    register_stubs(__cudaRegisterFunction);
    for (int i = 0; i < KERNEL_COUNT; i++)
        CHECK(__cudaGetKernel(&handles[i], KERNELS[i].stub));
}

// The form of a call for the legacy default stream, or its per-thread twin.
#define PTSZ(symbol) (per_thread ? symbol##_ptsz : symbol)
#define PTDS(symbol) (per_thread ? symbol##_ptds : symbol)

static void call_twinned_forms(Worker *worker, bool per_thread) {
    exercise_async(worker, PTSZ(cudaMallocAsync), PTSZ(cudaFreeAsync));
    exercise_pool(worker, PTSZ(cudaMallocFromPoolAsync), PTSZ(cudaFreeAsync));

    exercise_copy_kinds(worker, PTDS(cudaMemcpy));
    exercise_copy_kinds_async(worker, PTSZ(cudaMemcpyAsync));
    exercise_copy_2d_kinds(worker, PTDS(cudaMemcpy2D));
    exercise_copy_2d_kinds_async(worker, PTSZ(cudaMemcpy2DAsync));
    exercise_batch(worker, PTSZ(cudaMemcpyBatchAsync));

    exercise_stub_launch(worker, PTSZ(cudaLaunchKernel));
    exercise_stub_launch(worker, PTSZ(cudaLaunchCooperativeKernel));
    CHECK(PTSZ(__cudaLaunchKernel)(handles[plan_launch(worker)], GRID, BLOCK, NULL, SHARED_BYTES,
                                   worker->stream));
    RuntimeLaunchConfig config = {GRID, BLOCK, SHARED_BYTES, worker->stream, NULL, 0};
    CHECK(PTSZ(cudaLaunchKernelExC)(&config, KERNELS[plan_launch(worker)].stub, NULL));
    exercise_graph(worker, PTSZ(cudaStreamBeginCapture), PTSZ(cudaStreamEndCapture),
                   PTSZ(cudaGraphLaunch));

    exercise_stream_sync(worker, PTSZ(cudaStreamSynchronize));
}

void call_every_form(Worker *worker) {
    call_twinned_forms(worker, false);
    call_twinned_forms(worker, true);
    exercise_alloc_flags(worker, PINNED, cudaHostAlloc, cudaFreeHost);
    exercise_peer_copies(worker, cudaMemcpyPeer, cudaMemcpyPeerAsync);
    exercise_event_sync(worker, cudaEventSynchronize);
    exercise_device_sync(cudaDeviceSynchronize);
}

void tear_down_contexts(Worker *worker) { reset_last_device(worker, cudaDeviceReset); }

void keep_memory(Worker *worker) { keep_after_bad_device(worker); }
