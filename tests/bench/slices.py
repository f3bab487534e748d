"""The benchmark's side of a job: one timed slice of work for each line on stdin."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext


def serve(
    seconds: float,
    work: Callable[[], int],
    around_slice: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Answers as `rate --wait --repeat` does. `work` returns how many operations it did."""
    work()
    print("ready", file=sys.stderr, flush=True)
    for _ in sys.stdin:
        with around_slice():
            calls = elapsed_ns = 0
            cpu_start_ns, start_ns = time.process_time_ns(), time.monotonic_ns()
            while elapsed_ns < seconds * 1e9:
                calls += work()
                elapsed_ns = time.monotonic_ns() - start_ns
            cpu_ns = time.process_time_ns() - cpu_start_ns
        print(json.dumps({"calls": calls, "elapsed_ns": elapsed_ns, "cpu_ns": cpu_ns}), flush=True)
