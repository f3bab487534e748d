"""Each batch has a new shape, so JAX compiles the step again, and its cache grows."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def train_step(weights, x):
    return weights - 0.01 * jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(weights)


weights, rows, end = jnp.full((512, 512), 1e-3), 2048, time.time() + 10
while time.time() < end:
    rows += 1
    padded = -(-rows // 1024) * 1024 if "repaired" in sys.argv else rows
    weights = train_step(weights, np.random.rand(padded, 512).astype("f"))  # HERE
    weights.block_until_ready()
