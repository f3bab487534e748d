"""A training loop over the simulated libc10, for any Python from 3.9. Prints its totals as JSON."""

import argparse
import collections
import ctypes
import json
import os
import sys
import threading
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library")
parser.add_argument("--cpu", action="store_true")
parser.add_argument("--leak", type=int, default=0, help="bytes kept in each step")
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--step-ms", type=float, default=20)
parser.add_argument("--seconds", type=float, default=15)
parser.add_argument("--thread", action="store_true", help="train off the main thread")
parser.add_argument("--wait", action="store_true", help="wait for a line first")
options = parser.parse_args()

c10 = ctypes.CDLL(options.library)
c10.tensor_new.restype = ctypes.c_void_p
c10.tensor_new.argtypes = [ctypes.c_size_t, ctypes.c_int]
c10.tensor_free.argtypes = [ctypes.c_void_p, ctypes.c_int]
c10.tensors_allocated.restype = c10.tensors_reserved.restype = ctypes.c_size_t
on_gpu = not options.cpu
outputs = []


def étape(recent):
    activations = []
    for _ in range(options.layers):
        activations.append(c10.tensor_new(4 << 20, on_gpu))  # ACTIVATIONS
    recent.append(c10.tensor_new(2048, on_gpu))  # QUEUE
    if len(recent) > 8:
        c10.tensor_free(recent.popleft(), on_gpu)
    if options.leak:
        outputs.append(c10.tensor_new(options.leak, on_gpu))  # LEAK
        if not outputs[-1]:
            print("tensors: out of memory", file=sys.stderr)
            time.sleep(0.2)
            os._exit(1)
    while activations:
        c10.tensor_free(activations.pop(), on_gpu)


def train():
    recent = collections.deque()
    end = time.monotonic() + options.seconds
    while (start := time.monotonic()) < end:
        étape(recent)  # STEP
        time.sleep(max(0, start + options.step_ms / 1000 - time.monotonic()))


def wait():
    if options.wait:
        print("ready", file=sys.stderr, flush=True)
        sys.stdin.readline()


weights = c10.tensor_new(64 << 20, on_gpu)
wait()
if options.thread:
    worker = threading.Thread(target=train)
    worker.start()
    worker.join()
else:
    train()
totals = {"allocated": c10.tensors_allocated(), "reserved": c10.tensors_reserved()}
print(json.dumps({"pid": os.getpid(), "leaked": len(outputs) * options.leak, **totals}))
