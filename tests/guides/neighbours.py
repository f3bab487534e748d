"""Finds the nearest centres by a matrix product or, with `broadcast`, by differences."""

import sys

import numpy as np

generator = np.random.default_rng(0)
embeddings, centres = generator.random((4000, 128)), generator.random((256, 128))

for batch in np.split(embeddings, 4):
    if sys.argv[1:] == ["broadcast"]:
        distances = np.square(batch[:, None] - centres).sum(axis=-1)
    else:
        distances = np.square(centres).sum(axis=-1) - 2 * batch @ centres.T
    nearest = distances.argmin(axis=-1)
