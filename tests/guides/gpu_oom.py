"""Gives each new request a cache on the GPU until the GPU is full.

The session in `gpu-oom/` is this script's. README.md in this folder says how it was recorded.
"""

import time

import torch


def load_weights() -> torch.Tensor:
    return torch.empty(7 << 30, dtype=torch.float16, device="cuda")


def new_cache(tokens: int) -> torch.Tensor:
    return torch.empty(2, 32, tokens, 4096, dtype=torch.float16, device="cuda")


weights = load_weights()
caches = []
for tokens in [4096, 4096, 8192, 16384]:
    caches.append(new_cache(tokens))
    time.sleep(1)
