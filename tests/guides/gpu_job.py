"""Holds 256 MiB on the first GPU until it is ended. It calls the CUDA driver directly."""

import ctypes
import signal
import sys

cuda = ctypes.CDLL("libcuda.so.1")
context, memory = ctypes.c_void_p(), ctypes.c_uint64()


def check(code: int) -> None:
    if code != 0:
        sys.exit(f"CUDA error {code}")


check(cuda.cuInit(0))
check(cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0))
check(cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(256 << 20)))
signal.pause()
