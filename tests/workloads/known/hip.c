// known-hip: every form of every call of HIP.
#include "known/runtimes.h"

static Function functions[KERNEL_COUNT];

void load_api(void) {
    api = (Api){
        RUNTIME_FIELDS(hip),
        .reserve = hipMemAddressReserve,
        .unreserve = hipMemAddressFree,
        .create = hipMemCreate,
        .map = hipMemMap,
        .unmap = hipMemUnmap,
        .release = hipMemRelease,
        .retain = hipMemRetainAllocationHandle,
        .has_no_wrong_free = true,
    };
}

void start_api(void) {
    register_stubs(__hipRegisterFunction);
    Module module;
    CHECK(hipModuleLoadData(&module, ""));
    for (int i = 0; i < KERNEL_COUNT; i++)
        CHECK(hipModuleGetFunction(&functions[i], module, KERNELS[i].mangled));
}

// The form of a call for the legacy default stream, or its per-thread twin.
#define SPT(symbol) (per_thread ? symbol##_spt : symbol)

static void call_twinned_forms(Worker *worker, bool per_thread) {
    exercise_copy_kinds(worker, SPT(hipMemcpy));
    exercise_copy_kinds_async(worker, SPT(hipMemcpyAsync));
    exercise_copy_2d_kinds(worker, SPT(hipMemcpy2D));
    exercise_copy_2d_kinds_async(worker, SPT(hipMemcpy2DAsync));
    exercise_stub_launch(worker, SPT(hipLaunchKernel));
    exercise_stub_launch(worker, SPT(hipLaunchCooperativeKernel));
    exercise_graph(worker, SPT(hipStreamBeginCapture), SPT(hipStreamEndCapture),
                   SPT(hipGraphLaunch));
    exercise_stream_sync(worker, SPT(hipStreamSynchronize));
}

static void launch_work_items(Worker *worker, int (*call)(EXT_MODULE_LAUNCH)) {
    CHECK(call(functions[plan_launch(worker)], GRID.x * BLOCK.x, GRID.y * BLOCK.y, GRID.z * BLOCK.z,
               BLOCK.x, BLOCK.y, BLOCK.z, SHARED_BYTES, worker->stream, NULL, NULL, NULL, NULL, 0));
}

void call_every_form(Worker *worker) {
    call_twinned_forms(worker, false);
    call_twinned_forms(worker, true);

    exercise_alloc_flags(worker, worker->device, hipExtMallocWithFlags, hipFree);
    exercise_alloc_flags(worker, PINNED, hipHostMalloc, hipHostFree);
    exercise_alloc_flags(worker, PINNED, hipHostAlloc, hipFreeHost);
    exercise_async(worker, hipMallocAsync, hipFreeAsync);
    exercise_pool(worker, hipMallocFromPoolAsync, hipFreeAsync);

    exercise_copy_kinds_async(worker, hipMemcpyWithStream);
    exercise_copy(worker, HOST_TO_DEVICE, hipMemcpyHtoD);
    exercise_copy(worker, DEVICE_TO_HOST, hipMemcpyDtoH);
    exercise_copy(worker, DEVICE_TO_DEVICE, hipMemcpyDtoD);
    exercise_copy_async(worker, HOST_TO_DEVICE, hipMemcpyHtoDAsync);
    exercise_copy_async(worker, DEVICE_TO_HOST, hipMemcpyDtoHAsync);
    exercise_copy_async(worker, DEVICE_TO_DEVICE, hipMemcpyDtoDAsync);
    exercise_peer_copies(worker, hipMemcpyPeer, hipMemcpyPeerAsync);

    CHECK(hipExtLaunchKernel(KERNELS[plan_launch(worker)].stub, GRID, BLOCK, NULL, SHARED_BYTES,
                             worker->stream, NULL, NULL, 0));
    CHECK(hipModuleLaunchKernel(functions[plan_launch(worker)], FLAT_SHAPE, SHARED_BYTES,
                                worker->stream, NULL, NULL));
    launch_work_items(worker, hipExtModuleLaunchKernel);
    launch_work_items(worker, MANGLED_EXT_MODULE_LAUNCH);

    exercise_event_sync(worker, hipEventSynchronize);
    exercise_device_sync(hipDeviceSynchronize);
}

void tear_down_contexts(Worker *worker) { reset_last_device(worker, hipDeviceReset); }

void keep_memory(Worker *worker) { keep_after_bad_device(worker); }
