// Lazy initialisation, and each thread's current device.
#include "runtime/internal.h"

_Thread_local bool in_per_thread_call;
static _Thread_local int current_ordinal;
static _Thread_local bool has_context;

static int init_result;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Context primaries[MAX_DEVICES];

static void initialize(void) {
    init_result = find_driver() ? driver.cuInit(0) : INSUFFICIENT_DRIVER;
}

int runtime_enter(Needs needs) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (needs == NOTHING)
        return SUCCESS;
    pthread_once(&once, initialize);
    TRY(init_result);
    in_per_thread_call = needs == PER_THREAD;
    return needs >= CONTEXT && !has_context ? rt_set_device(current_ordinal) : SUCCESS;
}

int primary_context(int ordinal, Context *result) {
    if (ordinal < 0 || ordinal >= MAX_DEVICES)
        return INVALID_DEVICE;
    HOLD(&lock);
    if (!primaries[ordinal])
        TRY(driver.cuDevicePrimaryCtxRetain(&primaries[ordinal], ordinal));
    *result = primaries[ordinal];
    return SUCCESS;
}

int rt_device_count(int *count) { return driver.cuDeviceGetCount(count); }

int rt_get_device(int *ordinal) {
    *ordinal = current_ordinal;
    return SUCCESS;
}

int rt_set_device(int ordinal) {
    Context context;
    TRY(primary_context(ordinal, &context));
    TRY(driver.cuCtxSetCurrent(context));
    current_ordinal = ordinal;
    has_context = true;
    return SUCCESS;
}

// The real runtime also uses the name without _v2.
int rt_reset(void) { return driver.cuDevicePrimaryCtxReset(current_ordinal); }
