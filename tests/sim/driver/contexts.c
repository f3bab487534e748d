// Primary and created contexts, and each thread's stack of current ones.
#include "driver/internal.h"

enum { MAX_DEPTH = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ContextState primaries[MAX_DEVICES];
static _Thread_local struct {
    int depth;
    ContextState *contexts[MAX_DEPTH];
} stack;

static ContextState *top(void) { return stack.depth ? stack.contexts[stack.depth - 1] : NULL; }

ContextState *current_context(void) {
    ContextState *context = top();
    return context && context->references ? context : NULL;
}

static void retain(ContextState *context) {
    HOLD(&lock);
    if (context->references++ == 0) {
        own_usage(context->device)->contexts++;
        context->kernel_ns = 1000 * env_number("SIMGPU_KERNEL_US", 0);
    }
}

static int release(ContextState *context) {
    HOLD(&lock);
    if (context->references == 0)
        return INVALID_CONTEXT;
    if (--context->references == 0) {
        free_context_memory(context);
        own_usage(context->device)->contexts--;
    }
    return SUCCESS;
}

static ContextState *primary(int ordinal) {
    int device = device_of_ordinal(ordinal);
    if (device < 0)
        return NULL;
    HOLD(&lock);
    ContextState *context = &primaries[device];
    if (!context->primary)
        *context = (ContextState){.device = device, .primary = true};
    return context;
}

int drv_primary_retain(Context *result, int ordinal) {
    ContextState *context = primary(ordinal);
    if (!context)
        return INVALID_DEVICE;
    retain(context);
    *result = context;
    return SUCCESS;
}

int drv_primary_state(int ordinal, unsigned *flags, int *active) {
    ContextState *context = primary(ordinal);
    if (!context)
        return INVALID_DEVICE;
    *flags = 0;
    *active = context->references > 0;
    return SUCCESS;
}

int drv_primary_release(int ordinal) {
    ContextState *context = primary(ordinal);
    return context ? release(context) : INVALID_DEVICE;
}

// A reset leaves the references as they are: their holders must still release them.
int drv_primary_reset(int ordinal) {
    ContextState *context = primary(ordinal);
    if (!context)
        return INVALID_DEVICE;
    free_context_memory(context);
    return SUCCESS;
}

int drv_context_create(Context *result, unsigned flags UNUSED, int ordinal) {
    int device = device_of_ordinal(ordinal);
    if (device < 0)
        return INVALID_DEVICE;
    // Never freed, as other threads may still have it on their stacks after it is destroyed.
    ContextState *context = zeroed(sizeof *context);
    context->device = device;
    retain(context);
    *result = context;
    return drv_context_push(context);
}

int drv_context_create_v3(Context *result, void *affinities UNUSED, int affinity_count UNUSED,
                          unsigned flags, int ordinal) {
    return drv_context_create(result, flags, ordinal);
}

int drv_context_create_v4(Context *result, void *parameters UNUSED, unsigned flags, int ordinal) {
    return drv_context_create(result, flags, ordinal);
}

int drv_context_destroy(Context handle) {
    ContextState *context = handle;
    if (!context || context->primary)
        return INVALID_CONTEXT;
    if (top() == context)
        stack.depth--;
    return release(context);
}

int drv_context_set(Context context) {
    if (stack.depth)
        stack.depth--;
    return context ? drv_context_push(context) : SUCCESS;
}

int drv_context_flags(unsigned flags) {
    current_context()->wait_mode = flags & (WAIT_SPINNING | WAIT_YIELDING | WAIT_BLOCKING);
    return SUCCESS;
}

int drv_context_get(Context *result) {
    *result = top();
    return SUCCESS;
}

int drv_context_push(Context context) {
    if (!context || stack.depth == MAX_DEPTH)
        return INVALID_VALUE;
    stack.contexts[stack.depth++] = context;
    return SUCCESS;
}

int drv_context_pop(Context *result) {
    if (!stack.depth)
        return INVALID_CONTEXT;
    if (result)
        *result = top();
    stack.depth--;
    return SUCCESS;
}
