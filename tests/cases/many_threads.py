"""A pool of eight threads, to be run under a quota of half a core."""

import sys
import time

import torch

torch.set_num_threads(1 if "repaired" in sys.argv else 8)
net, end = torch.nn.Linear(512, 512), time.time() + 12
while time.time() < end:
    net(torch.randn(256, 512)).relu().sum()  # HERE
