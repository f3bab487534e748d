"""A healthy loop with a loader, gradient accumulation, two optimizers, evaluations and checkpoints.

Under torchrun it is a DDP job. With the argument `compile`, its model is compiled.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import timers

EPOCHS, ACCUMULATION = 4, 2

is_ranked = "RANK" in os.environ
model = nn.Sequential(nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 768), nn.Linear(768, 10))
optimizers = [torch.optim.AdamW(model[:2].parameters()), torch.optim.Adam(model[2:].parameters())]
if is_ranked:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
if "compile" in sys.argv:
    model = torch.compile(model, backend="aot_eager")


def loader(batches):
    rows = 256 * batches
    return DataLoader(TensorDataset(torch.randn(rows, 512), torch.randint(10, (rows,))), 256)


training, held_out = loader(120), loader(30)
for epoch in range(EPOCHS):
    for number, (x, y) in enumerate(timers.timed_batches(training), 1):
        with timers.timed("forward"):
            loss = nn.functional.cross_entropy(model(x), y)
        with timers.timed("backward"):
            loss.backward()
        if number % ACCUMULATION == 0:
            timers.end_step()
            with timers.timed("optimizer"):
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    with timers.timed("evaluation"), torch.no_grad():
        print(epoch, sum(model(x).argmax(1).eq(y).sum().item() for x, y in held_out))
    with timers.timed("checkpoint"), tempfile.TemporaryFile() as file:
        torch.save(model.state_dict(), file)
timers.counts.update(evaluations=EPOCHS, checkpoints=EPOCHS)
if not is_ranked or dist.get_rank() == 0:
    timers.tell()
if is_ranked:
    dist.destroy_process_group()
