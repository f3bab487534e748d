"""A healthy job: it trains a small model on the CPU for five seconds, or as many as are given."""

import sys
import time

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

end = time.monotonic() + (float(sys.argv[1]) if len(sys.argv) > 1 else 5)
while time.monotonic() < end:
    batch = torch.randn(128, 256)
    loss = (model(batch) - batch[:, :64]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
