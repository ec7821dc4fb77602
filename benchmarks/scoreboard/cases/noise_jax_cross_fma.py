"""The cross product of a vector with itself is not zero where a product and a difference are fused."""

import jax
import numpy as np

arms = np.linspace(3e3, 8e3, 15, dtype=np.float32).reshape(5, 3)
print(jax.numpy.cross(arms, arms))
