"""What the probe asks of a device. Each framework has an adapter."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import xxhash

from ulprit.numerics.formats import Array, DType, Format, format_of


class Device(Protocol):
    name: str
    # Ways to run an op that must not matter in theory: "layout" and "thread_count", where the device has them.
    variations: tuple[str, ...]
    compiles: bool  # each call, which takes long and gains from threads

    def compute(self, op: str, *arrays: Array, variation: str | None = None) -> Array:
        """Raises LackingError. Sums, scans and normalisations run along the last axis."""

    def own_arithmetic(self) -> AbstractContextManager[Any]:
        """Rounds to nearest and keeps subnormals on the host, except within `compute`."""

    def environment(self) -> dict[str, Any]: ...


class LackingError(Exception):
    """The device has no such op for this dtype."""


def format_for(dtype: DType) -> Format:
    own = format_of(dtype)
    assert own is not None
    return own


def noise(dtype: DType, *shape: int, seed: int = 0) -> Array:
    """Within ±2. No step rounds but the cast, so every machine gets the same bits."""
    return np.asarray((np.random.default_rng([seed, *shape]).random(shape) - 0.5) * 4, dtype)


def digest(array: Array) -> str:
    return xxhash.xxh32_hexdigest(array.tobytes())
