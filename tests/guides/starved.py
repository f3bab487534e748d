"""Trains on the CPU, with one worker that fetches each sample from a slow store."""

import time

import torch
from slow import train_on
from torch.utils.data import DataLoader, Dataset


class RemoteSamples(Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 960

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.005)  # stands for a read over the network
        return torch.randn(256)


if __name__ == "__main__":
    for batch in DataLoader(RemoteSamples(), batch_size=16, num_workers=1):
        train_on(batch)
