"""The job of `slow.py`, with markers for its phase and its steps."""

import json
import os
from pathlib import Path

from slow import next_batch, train_on


def mark(**fields: object) -> None:
    if path := os.environ.get("STORMLOG_MARKERS"):
        with Path(path).open("a") as file:
            file.write(json.dumps(fields) + "\n")


mark(phase="train")
for step in range(50):
    loss = train_on(next_batch())
    mark(step=step, loss=loss)
