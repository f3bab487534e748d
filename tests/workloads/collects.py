"""Spends a second asleep, and a second in the garbage collector."""

import gc
import time


class Job:
    def sommeil(self) -> None:
        time.sleep(1)  # SLEEP


heap = [[number] for number in range(300_000)]
Job().sommeil()
end = time.monotonic() + 1
while time.monotonic() < end:
    gc.collect()  # COLLECT
