"""Real PyTorch for CUDA on a simulated GPU of 1 GiB: cuda_memory.py SCENARIO.

Prints PyTorch's own figures as one line of JSON. No kernel can run, so every tensor is empty.
"""

from __future__ import annotations

import json
import os
import sys
import traceback

import torch

MIB = 1 << 20
held: list[torch.Tensor] = []


def empty(size: int, device: int = 0) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")


def totals() -> None:
    """Leaves all four figures different, on two devices, and waits at the peak."""
    for device in (0, 1):
        held.extend(empty(size, device) for size in (1, 1000, 3 * MIB + 1, (50 + device) * MIB))
    brief = [empty(200 * MIB + 1), empty(90 * MIB + 1, 1)]
    print("ready", file=sys.stderr, flush=True)
    sys.stdin.readline()
    brief.clear()
    torch.cuda.empty_cache()
    # That reported nothing, so the lower reserved bytes are seen only with the next tensor.
    held.extend(empty(5000, device) for device in (0, 1))


def oom() -> None:
    held.extend([empty(700 * MIB), empty(1000)])
    torch.empty(400 * MIB, dtype=torch.uint8, device="cuda")  # TOO MUCH


def retry() -> None:
    """The first stays in the cache, where it is too small for the second and in its way."""
    empty(600 * MIB)
    held.append(empty(700 * MIB))


def figures(device: int) -> dict[str, int]:
    return {
        "allocated_bytes": torch.cuda.memory_allocated(device),
        "reserved_bytes": torch.cuda.memory_reserved(device),
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(device),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
    }


def main() -> int:
    try:
        {"totals": totals, "oom": oom, "retry": retry}[sys.argv[1]]()
    except torch.OutOfMemoryError:
        traceback.print_exc()
    stats = torch.cuda.memory_stats(0)
    truth = {
        "pid": os.getpid(),
        "devices": [figures(0), figures(1)],
        "ooms": stats["num_ooms"],
        "retries": stats["num_alloc_retries"],
    }
    print(json.dumps(truth), flush=True)
    return 1 if truth["ooms"] else 0


if __name__ == "__main__":
    # No destructors: what the figures say is held must still be held at exit.
    os._exit(main())
