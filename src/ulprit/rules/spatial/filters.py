"""Interpolation filters: the weights of the pixels around a position that was computed in floating point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, distance, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import sin


@dataclass(frozen=True)
class Filter:
    """An even function of the distance to a pixel, zero from `support` on. `steepest` bounds its slope."""

    shape: Callable[[Ball], Ball]
    support: float
    steepest: float

    def pixels(self, position: Ball, stretch: float = 1.0) -> Array:
        """On a new last axis, every pixel that may count while the position is less than half a pixel off."""
        reach = math.ceil(self.support * stretch)
        return np.asarray(np.rint(position.value).astype(np.int64)[..., None] + np.arange(-reach, reach + 1))

    def weights(self, offset: Ball) -> Ball:
        """The rounding errors of the filter's formula, plus steepest·δ for an offset that is δ off."""
        # At the edge of the support the formula is still evaluated, and cancels to zero only roughly.
        weight = self.shape(Ball(np.minimum(offset.magnitude, self.support)))
        error = np.where(self.reaches(offset), weight.radius + self.steepest * offset.radius, 0.0)
        return Ball(np.where(offset.magnitude < self.support, weight.value, 0.0), error)

    def reaches(self, offset: Ball) -> Array:
        return np.asarray(offset.magnitude <= self.support + offset.radius)


def _cubic(a: float, t: Ball) -> Ball:
    """Keys's cubic convolution."""
    return where(t.value <= 1, ((a + 2) * t - (a + 3)) * t * t + 1, ((a * t - 5 * a) * t + 8 * a) * t - 4 * a)


def _cubic_slope(a: float, t: Ball) -> Ball:
    return where(t.value <= 1, (3 * (a + 2) * t - 2 * (a + 3)) * t, (3 * a * t - 10 * a) * t + 8 * a)


def _sinc(t: Ball) -> Ball:
    angle = t * math.pi
    return where(t.value == 0, 1.0, sin(angle) / angle)


LINEAR = Filter(lambda t: 1 - t, 1, 1)
CUBIC = Filter(partial(_cubic, -0.75), 2, 1.35)  # PyTorch's a; the steepest slope is (a + 3)² / 3(a + 2)
CUBIC_SLOPE = Filter(partial(_cubic_slope, -0.75), 2, 4.5)  # steepest at 0, with 2(a + 3)
PILLOW_CUBIC = Filter(partial(_cubic, -0.5), 2, 1.39)  # Pillow's a; 25/18 by the same formula as CUBIC
LANCZOS = Filter(lambda t: _sinc(t) * _sinc(t / 3), 3, 1.46)  # chosen: a margin over its steepest slope, 1.375


def stored(weights: Ball) -> Ball:
    """Rows of weights, which 16-bit kernels may keep in 16 bits, as they may the result of each axis's pass.

    The first costs one rounding of the row's largest weight, since a weight may be formed as 1 − another.
    """
    current = arithmetic()
    if not current.is_narrow:
        return weights
    largest = weights.magnitude.max(-1, keepdims=True)
    return weights.widened(current.step * (weights.magnitude + largest) * (weights.radii > 0))


def floors(position: Ball) -> tuple[Array, Array]:
    """The least and the greatest pixel to which a position may be rounded down."""
    low, high = (np.floor(position.value + sign * position.radius).astype(np.int64) for sign in (-1, 1))
    return low, high


def either_pixel(low: Array, high: Array) -> tuple[Array, Array, Ball]:
    """A choice between two pixels as a table of taps: the pixels, which are used, and weights of ½ ± ½ in doubt."""
    doubt = np.stack([low != high] * 2, -1)
    return np.stack([low, high], -1), doubt | [True, False], Ball(np.where(doubt, 0.5, 1.0), 0.5 * doubt)


def any_choice(pick: Callable[[Sequence[Array]], Array], ends: Sequence[tuple[Array, Array]], got: Array) -> Array:
    """What `pick` gives for one pixel on each axis, where each element may take either end of each axis."""
    choices = itertools.product(*([low] if np.array_equal(low, high) else [high, low] for low, high in ends))
    result = pick(next(choices))
    for other in map(pick, choices) if got.shape == result.shape else ():
        result = np.where(distance(widen(other), widen(got)) == 0, other, result)
    return result
