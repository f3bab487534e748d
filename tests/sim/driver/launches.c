// Launches, graphs, streams, events and waiting. Nothing runs: a launch only makes its device busy.
#include "driver/internal.h"

void (*launch_hook)(void);
static uint64_t sync_us;

__attribute__((constructor)) static void read_sync_time(void) {
    sync_us = env_number("SIMGPU_SYNC_US", 0);
}

static int run(void *work) {
    if (!work)
        return INVALID_HANDLE;
    ContextState *context = current_context();
    uint64_t kernel_ns = context->kernel_ns;
    if (kernel_ns)
        queue_job(context->device, kernel_ns, NULL, context->wait_mode);
    else
        mark_busy(context->device);
    return SUCCESS;
}

int drv_launch(Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
               unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes UNUSED,
               Stream stream UNUSED, void **arguments UNUSED, void **extra UNUSED) {
    if (!(grid_x && grid_y && grid_z && block_x && block_y && block_z))
        return INVALID_VALUE;
    if (launch_hook)
        launch_hook();
    return run(function);
}

int drv_launch_cooperative(Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                           unsigned block_x, unsigned block_y, unsigned block_z,
                           unsigned shared_bytes, Stream stream, void **arguments) {
    return drv_launch(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                      stream, arguments, NULL);
}

int drv_launch_config(const DriverLaunchConfig *config, Function function, void **arguments,
                      void **extra) {
    Dim3 grid = config->grid, block = config->block;
    return drv_launch(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                      config->shared_bytes, config->stream, arguments, extra);
}

// Streams, events and captured graphs have no state; they only need distinct handles.
int drv_object_create(void **result, unsigned flags UNUSED) {
    *result = zeroed(1);
    return SUCCESS;
}

int drv_event_record(Event event, Stream stream UNUSED) { return event ? SUCCESS : INVALID_HANDLE; }

int drv_capture_begin(Stream stream UNUSED, int mode UNUSED) { return SUCCESS; }

int drv_capture_end(Stream stream UNUSED, Graph *result) { return drv_object_create(result, 0); }

int drv_graph_instantiate(Graph *result, Graph graph, uint64_t flags UNUSED) {
    if (!graph)
        return INVALID_VALUE;
    *result = zeroed(sizeof(GraphState));
    return SUCCESS;
}

int drv_graph_launch(Graph graph, Stream stream UNUSED) {
    const GraphState *state = graph;
    if (!state || !state->seat)
        return run(graph);
    ContextState *context = current_context();
    queue_job(context->device, state->transfer_ns, state->seat, context->wait_mode);
    return SUCCESS;
}

void wait_for_device(void) {
    ContextState *context = current_context();
    if (context)
        wait_for_queue(context->device, context->wait_mode);
}

int drv_sync_current(void) {
    wait_for_device();
    sleep_us(sync_us);
    return SUCCESS;
}

int drv_sync(void *object UNUSED) { return drv_sync_current(); }
