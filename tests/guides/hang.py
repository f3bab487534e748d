"""One rank of a job on the CPU. Rank 1 has too few batches, and waits for ever for the next."""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
batches: "queue.Queue[torch.Tensor]" = queue.Queue()
for _ in range(19 if dist.get_rank() == 1 else 20):
    batches.put(torch.randn(64, 256))


def step() -> None:
    batch = batches.get()
    gradients = batch.mean(dim=0)
    dist.all_reduce(gradients)


for number in range(20):
    if dist.get_rank() == 0:
        print(f"step {number}", flush=True)
    step()
dist.destroy_process_group()
