"""The inputs of a probe, which are the same on every machine."""

from __future__ import annotations

import numpy as np
import xxhash

from ulprit.numerics.formats import Array, DType, Format, format_of


def format_for(dtype: DType) -> Format:
    own = format_of(dtype)
    assert own is not None
    return own


def noise(dtype: DType, *shape: int, seed: int = 0) -> Array:
    """Within ±2. No step rounds but the cast, so every machine gets the same bits."""
    return np.asarray((np.random.default_rng([seed, *shape]).random(shape) - 0.5) * 4, dtype)


def digest(array: Array) -> str:
    return xxhash.xxh32_hexdigest(array.tobytes())
