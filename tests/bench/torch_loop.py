"""Trains a small transformer on the CPU. Usage: train.py SECONDS_PER_SLICE"""

import sys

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

    serve(float(sys.argv[1]), step)


if __name__ == "__main__":
    main()
