"""Energies of many particles, each after the same change of basis."""

import jax
import numpy as np

basis, velocities = (np.random.default_rng(3).standard_normal((rows, 3), np.float32) for rows in (3, 40_000))
print(jax.jit(jax.vmap(lambda velocity: jax.numpy.square(basis @ velocity).sum()))(velocities))
