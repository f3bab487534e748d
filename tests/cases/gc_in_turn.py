"""For two ranks. Full collections of a large heap fall on different steps in each."""

import gc
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
index = [[number] for number in range(1_500_000)]
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(net.parameters(), 1e-4)
if "repaired" in sys.argv:
    gc.freeze()
for step in range(300):
    if step % 20 == 10 * dist.get_rank():
        gc.collect()  # HERE
    optimizer.zero_grad()
    net(torch.randn(64, 256)).mean().backward()
    optimizer.step()
    time.sleep(0.01)
dist.destroy_process_group()
