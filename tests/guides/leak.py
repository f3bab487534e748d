"""Trains on the CPU for 15 seconds, and keeps every step's output for a metric at the end."""

import time

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
outputs: list[torch.Tensor] = []


def step() -> None:
    batch = torch.randn(256, 256)
    output = model(batch)
    optimizer.zero_grad()
    (output - batch).square().mean().backward()
    optimizer.step()
    outputs.append(output.detach())


end = time.monotonic() + 15
while time.monotonic() < end:
    step()
print(f"mean output {sum(output.mean() for output in outputs) / len(outputs):.4f}")
