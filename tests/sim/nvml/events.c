// Event sets. Each `xid` or `ecc` line of nvml.conf is one event, which each set gets once.
//
// A set remembers events by what they say, not by where they stand, so the file can be rewritten
// without repeating them. A second line that says the same is a second event.
#include "nvml/internal.h"

enum { POLL_MS = 20 };

typedef struct Delivered {
    EventData event;
    struct Delivered *next;
} Delivered;

typedef struct {
    uint64_t masks[MAX_DEVICES];
    Delivered *delivered;
} EventSet;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Its type is 0 if the rule is no event.
static EventData event_of(const Rule *rule) {
    if (rule->verb != XID && rule->verb != ECC)
        return (EventData){0};
    uint64_t type = rule->verb == XID                  ? EVENT_XID
                    : strcmp(rule->name, "single") == 0 ? EVENT_SINGLE_BIT_ECC
                                                        : EVENT_DOUBLE_BIT_ECC;
    return (EventData){gpu_handle(rule->device, 0), type, rule->value, NO_INSTANCE, NO_INSTANCE};
}

static bool same_event(EventData a, EventData b) {
    return a.gpu == b.gpu && a.type == b.type && a.data == b.data;
}

static bool is_pending(const EventSet *set, const Rule *rule) {
    EventData event = event_of(rule);
    if (!event.type || !(set->masks[rule->device] & event.type))
        return false;
    int pending = 0;
    for (const Rule *earlier = conf.rules; earlier <= rule; earlier++)
        pending += same_event(event_of(earlier), event);
    for (const Delivered *old = set->delivered; old; old = old->next)
        pending -= same_event(old->event, event);
    return pending > 0;
}

static bool take_event(EventSet *set, EventData *result) {
    HOLD(&lock);
    EACH_RULE(rule) {
        if (!is_pending(set, rule))
            continue;
        Delivered *delivered = zeroed(sizeof *delivered);
        *result = event_of(rule);
        *delivered = (Delivered){*result, set->delivered};
        set->delivered = delivered;
        return true;
    }
    return false;
}

PUBLIC int nvmlEventSetCreate(EventSet **result) {
    ENTER();
    *result = zeroed(sizeof **result);
    return SUCCESS;
}

PUBLIC int nvmlEventSetFree(EventSet *set) {
    ENTER();
    for (Delivered *old; (old = set->delivered); free(old))
        set->delivered = old->next;
    free(set);
    return SUCCESS;
}

PUBLIC int nvmlDeviceRegisterEvents(Gpu *gpu, uint64_t mask, EventSet *set) {
    ENTER_WHOLE(gpu);
    if (mask & ~(uint64_t)(EVENT_SINGLE_BIT_ECC | EVENT_DOUBLE_BIT_ECC | EVENT_XID))
        return NVML_NOT_SUPPORTED;
    HOLD(&lock);
    set->masks[gpu->device] |= mask;
    return SUCCESS;
}

PUBLIC int nvmlEventSetWait_v2(EventSet *set, EventData *result, unsigned timeout_ms) {
    for (unsigned left_ms = timeout_ms;;) {
        ENTER();
        if (take_event(set, result))
            return SUCCESS;
        if (!left_ms)
            return NVML_TIMEOUT;
        unsigned pause_ms = left_ms < POLL_MS ? left_ms : POLL_MS;
        sleep_us(1000 * pause_ms);
        left_ms -= pause_ms;
    }
}
