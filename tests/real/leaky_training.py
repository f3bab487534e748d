"""Trains on the CPU for 15 seconds. With `leak`, it keeps each step's output."""

import sys
import time

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 64))
optimizer = torch.optim.Adam(model.parameters())
outputs: list[torch.Tensor | None] = []


def step() -> None:
    batch = torch.randn(128, 256)
    output = model(batch)  # LEAK
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    outputs.append(output.detach() if sys.argv[1] == "leak" else None)


step()
print("ready", file=sys.stderr, flush=True)
end = time.monotonic() + 16
while time.monotonic() < end:
    step()
print(len(outputs) * 128 * 64 * 4 // 16)
