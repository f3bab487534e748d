"""Runs attention over short sequences, and then over one that is far too long."""

import resource

import torch

# The limit makes the allocation fail on any machine, before it can crowd out other programs.
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
torch.set_num_threads(1)


def attention(tokens: torch.Tensor) -> torch.Tensor:
    scores = tokens @ tokens.T
    return scores.softmax(dim=-1) @ tokens


for length in [512, 1024, 2048, 65536]:
    attention(torch.randn(length, 64))
    print(f"{length} tokens fit", flush=True)
