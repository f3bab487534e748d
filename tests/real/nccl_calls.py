"""Calls each collective of a real NCCL once, with no communicator, so that each fails at once."""

import ctypes
import json
import sys

nccl = ctypes.CDLL(sys.argv[1])
print("ready", file=sys.stderr, flush=True)
sys.stdin.read()

HALF, HALF_BYTES = 6, 2
names = ["AllReduce", "ReduceScatter", "AllGather", "AlltoAll", "Broadcast", "Gather", "Scatter"]
names += ["Reduce"]
calls = [(name + form, [None, None]) for name in names for form in ["", "Config"]]
calls += [(name, [None]) for name in ["Send", "Recv", "Bcast"]]
total = 0
for bit, (name, buffers) in enumerate(calls):
    # A bit of its own, so that a call which is missed or counted twice shows in the sum.
    elements = 1 << bit
    getattr(nccl, f"nccl{name}")(*buffers, ctypes.c_size_t(elements), HALF, *[None] * 5)
    total += elements * HALF_BYTES
print(json.dumps({"count": len(calls), "bytes": total}))
