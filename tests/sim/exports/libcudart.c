// libcudart.so.12
#include "runtime/internal.h"

const char *visible_devices(void) { return getenv("CUDA_VISIBLE_DEVICES"); }

#define EXPORT_ROW(...) EXPORT(PUSH_FIRST, runtime_enter, __VA_ARGS__)
CUDART_API(EXPORT_ROW)

#define FORWARD_ROW(symbol, needs, ...) FORWARD(PUSH_FIRST, symbol, __VA_ARGS__)
CUDART_FORWARDERS(FORWARD_ROW)
