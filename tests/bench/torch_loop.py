"""Trains a small transformer on the CPU.

Usage: torch_loop.py SECONDS_PER_SLICE FLAG

A slice that begins while the file FLAG exists runs under torch.profiler. With a slice of 0 seconds,
the loop runs until it is killed.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from slices import serve

WORDS, WIDTH, BATCH, LENGTH = 1000, 128, 8, 32


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # Weights that decay into denormals would make later steps slower than earlier ones.
    torch.set_flush_denormal(True)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH),
        torch.nn.TransformerEncoder(layer, 2),
        torch.nn.Linear(WIDTH, WORDS),
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> int:
        words = torch.randint(WORDS, (BATCH, LENGTH + 1))
        logits = model(words[:, :-1]).flatten(0, 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, words[:, 1:].flatten()).backward()
        optimizer.step()
        return 1

    def around_slice() -> AbstractContextManager[object]:
        return torch.profiler.profile() if Path(sys.argv[2]).exists() else nullcontext()

    if float(sys.argv[1]) == 0:
        print("ready", file=sys.stderr, flush=True)
        while True:
            step()
    serve(float(sys.argv[1]), step, around_slice)


if __name__ == "__main__":
    main()
