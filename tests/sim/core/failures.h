// SIMGPU_FAIL=name:code[:nth],... makes named exports fail: always, or on their nth call only.
#pragma once

// The code that this call of `symbol` must return, or 0 to let it go ahead.
int injected_failure(const char *symbol);
