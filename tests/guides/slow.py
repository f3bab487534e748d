"""Trains on the CPU, with a data set that prepares each sample in plain Python."""

import random

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def augment(sample: list[float]) -> list[float]:
    return [value + random.gauss(0, 0.1) for value in sample]


def next_batch() -> torch.Tensor:
    return torch.tensor([augment([0.5] * 256) for _ in range(256)])


def train_on(batch: torch.Tensor) -> float:
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return float(loss.item())


if __name__ == "__main__":
    for _ in range(120):
        train_on(next_batch())
