"""Launches kernels from Python for five seconds. Usage: gpu_loop.py HOW

HOW says how the host waits: `spin` or `block` in a sync, in a full `queue`, `never`, or `often`.
"""

import ctypes
import sys
import time

BLOCKING_SYNC = 4

how, cuda = sys.argv[1], ctypes.CDLL("libcuda.so.1")
context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
if how == "block":
    cuda.cuCtxSetFlags(BLOCKING_SYNC)
cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1 << 30))
cuda.cuModuleLoadData(ctypes.byref(module), b"")
cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"work")

end = time.monotonic() + 5
while time.monotonic() < end:
    sum(range(0 if how == "often" else 5000))  # WORK
    assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0
    if how in ("spin", "block", "often"):
        cuda.cuStreamSynchronize(None)  # SYNC
