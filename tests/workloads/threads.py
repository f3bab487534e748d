"""One thread that spins, one that waits for a lock, and a main thread that waits for input."""

import sys
import threading

started = threading.Barrier(3)


def spin() -> None:
    started.wait()
    while True:
        pass


def starve() -> None:
    lock = threading.Lock()
    lock.acquire()
    started.wait()
    lock.acquire()  # STARVE


for work in (spin, starve):
    threading.Thread(target=work, daemon=True).start()
started.wait()
threading.Event().wait(0.2)
print("ready", file=sys.stderr, flush=True)
sys.stdin.readline()
