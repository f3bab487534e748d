"""Does little but enter the kernel. Usage: bystander.py switches|faults SECONDS_PER_SLICE"""

import mmap
import os
import sys
import threading
from collections.abc import Callable

from slices import serve

ROUND_TRIPS, PAGES = 500, 2048


def switches() -> Callable[[], int]:
    """Two threads pass a byte to and fro. On one CPU, each pass is a wake-up and a switch."""
    (ping_out, ping_in), (pong_out, pong_in) = os.pipe(), os.pipe()

    def echo() -> None:
        while True:
            os.write(pong_in, os.read(ping_out, 1))

    def work() -> int:
        for _ in range(ROUND_TRIPS):
            os.write(ping_in, b".")
            os.read(pong_out, 1)
        return 2 * ROUND_TRIPS

    # A batch thread does not preempt its waker, which may still want the interpreter's lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=echo, daemon=True).start()
    return work


def faults() -> int:
    with mmap.mmap(-1, PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(PAGES)
    return PAGES


if __name__ == "__main__":
    serve(float(sys.argv[2]), switches() if sys.argv[1] == "switches" else faults)
