"""Three workers share memory with their parent. Prints the job's true total as JSON.

With `fork` they inherit a buffer and each copies a quarter of it. With `exec` they are ranks
that map the same shared memory.
"""

import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

SIZE = 128 << 20


def touch(memory: mmap.mmap, start: int, end: int) -> None:
    for at in range(start, end, mmap.PAGESIZE):
        memory[at] = 1


def proportional_bytes(pid: int) -> int:
    with Path(f"/proc/{pid}/smaps_rollup").open() as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))


def stay(ready: int, done: int) -> None:
    os.write(ready, b".")
    os.read(done, 1)
    os._exit(0)


if sys.argv[1] == "worker":
    descriptor, ready, done = map(int, sys.argv[2:])
    memory = mmap.mmap(descriptor, SIZE)
    touch(memory, 0, SIZE)
    stay(ready, done)

descriptor = os.memfd_create("weights")
os.ftruncate(descriptor, SIZE)
is_forking = sys.argv[1] == "fork"
memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE) if is_forking else mmap.mmap(descriptor, SIZE)
touch(memory, 0, SIZE)
(heard, ready), (done, release) = os.pipe(), os.pipe()
workers = []
for rank in range(3):
    if not is_forking:
        passed = (descriptor, ready, done)
        words = [sys.executable, __file__, "worker", *map(str, passed)]
        variables = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"}
        workers.append(subprocess.Popen(words, pass_fds=passed, env=variables).pid)
    elif pid := os.fork():
        workers.append(pid)
    else:
        os.close(release)
        touch(memory, 0, SIZE // 4)
        stay(ready, done)
    os.read(heard, 1)
total = sum(map(proportional_bytes, [os.getpid(), *workers]))
print(json.dumps({"host_bytes": total}), flush=True)
print("ready", file=sys.stderr, flush=True)
sys.stdin.readline()
os.close(release)
for pid in workers:
    os.waitpid(pid, 0)
