"""One rank of a job on the CPU. Rank 1 waits longer for its data, as on a slow file system."""

import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def next_batch() -> torch.Tensor:
    time.sleep(0.06 if dist.get_rank() == 1 else 0.01)
    return torch.randn(64, 256)


for _ in range(50):
    optimizer.zero_grad()
    model(next_batch()).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
