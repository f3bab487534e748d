"""Stopwatches with which a job measures its own steps, for tests to hold the observer against."""

import json
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager

ends = []
parts = defaultdict(float)
counts = defaultdict(int)


def add(part, seconds):
    """Steps run from one call of the optimizer to the next, so the first is left out."""
    if ends:
        parts[part] += seconds


@contextmanager
def timed(part):
    began = time.perf_counter()
    yield
    add(part, time.perf_counter() - began)


def timed_batches(loader):
    batches = iter(loader)
    while True:
        with timed("data"):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def end_step():
    ends.append(time.perf_counter() - parts["evaluation"])


def tell():
    span = ends[-1] - ends[0]
    lengths = [later - earlier for earlier, later in zip(ends, ends[1:])]
    shares = {part: seconds / span for part, seconds in parts.items() if part != "evaluation"}
    truth = {"count": len(ends), "p50_ns": statistics.median(lengths) * 1e9, "shares": shares}
    print("\ntruth:", json.dumps(truth | counts), flush=True)
