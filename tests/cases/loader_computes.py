"""Two loader workers filter a large picture, of which training uses a small copy."""

import sys
import time

import numpy as np
import torch
from torch import nn

SIDE = 64 if "repaired" in sys.argv else 768
picture = np.random.rand(SIDE, SIDE)


def augment(image):
    return np.fft.irfft2(np.fft.rfft2(image) * 0.5)  # HERE


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        small = augment(picture)[:: SIDE // 64, :: SIDE // 64]
        return torch.from_numpy(small).float()[None], index % 10


net = nn.Sequential(nn.Conv2d(1, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
end = time.time() + 8
for x, y in torch.utils.data.DataLoader(Pictures(), batch_size=16, num_workers=2):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x), y).backward()
    optimizer.step()
    if time.time() > end:
        break
