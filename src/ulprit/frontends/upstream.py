"""The gradients from above, for which a kernel's own are judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.verdicts import Word


class Placement(Word):
    """Of an array in its memory."""

    TRANSPOSED = "transposed"
    PADDED = "a slice of wider rows"
    STEPPED = "every other element of a larger array"
    UNALIGNED = "at an odd address"


@dataclass(frozen=True)
class Upstream:
    """`placed` turns each into the array that a kernel's backward gets. It also takes the result's position."""

    is_positive: bool = False  # with both signs, a lost mean of them is too small to show in 16 bits
    layout: Placement | None = None
    placed: Callable[[Any, int], Any] = lambda gradient, output: gradient

    def values(self, shape: Sequence[int], output: int) -> Array:
        """Halves of small integers, which every dtype holds. A 1 would hide that a loss's backward ignores it."""
        draws = np.random.default_rng([output, 1])  # not the inputs' seed, or the signs would agree with theirs
        values = np.asarray(draws.choice([-1.5, -0.5, 0.5, 1.5], tuple(shape)), np.float32)
        return np.asarray(np.abs(values)) if self.is_positive else values
