"""Allowances for ops that chain many matrix products, where a ball's radius would grow exponentially.

Their definitions are written in jittered steps, and the allowance is the `Spread` of a few runs. This is an estimate
and no bound: it takes roundings to be independent. So a second look makes more runs, and adds one in which every
rounding goes toward zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Arithmetic, Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import BFLOAT16, FLOAT32, TF32, Array
from ulprit.numerics.noise import Model, Noise, finite
from ulprit.numerics.spread import FEWEST_RUNS, Spread
from ulprit.numerics.sums import BAND_WIDTH
from ulprit.verdicts import Cause, Kind

ACTIVATION_ULPS = 5  # of tanh in OpenCL and Metal, counted at 1 because a sigmoid may be built from it
FAST_TANH_ERROR = 2.0**-11  # CUDA's intrinsic; in 16 bits it is no worse than storing the result
CAREFUL_RUNS = 8  # chosen: for the second look
MOST_LOST = 0.1  # chosen: the share of an output that may be swamped by its allowance


@dataclass(frozen=True)
class JitteredRun:
    """One evaluation."""

    assumed: Arithmetic
    noise: Noise
    is_truncating: bool = False

    @cached_property
    def wide(self) -> Arithmetic:
        """That of library functions and reductions, which work in float32 or wider."""
        return Arithmetic.sound(self.assumed.storage)

    def disturbed(self, x: Array, bound: Callable[[], Array | float]) -> Array:
        """`bound` is for rounding to nearest, which is half of a radius."""
        if self.is_truncating:
            return np.asarray(x - np.sign(x) * finite(bound()))
        return self.noise.step(x, 0.0 if self.noise.is_true else 2 * finite(bound()))

    def stored(self, x: Array) -> Array:
        """A result that kernels write to memory in the data's format."""
        storage = self.assumed.storage
        smallest = storage.smallest_normal if self.assumed.flushes else storage.smallest
        smallest = max(smallest, self.wide.steps.smallest_normal)
        if self.assumed.overflows and not self.noise.is_true:
            x = np.where(np.abs(x) > storage.largest, np.nan, x)
        return self.disturbed(x, lambda: storage.u * np.abs(x) + smallest * (x != 0))

    def rounded(self, x: Array) -> Array:
        """An intermediate result."""
        return self.disturbed(x, lambda: self.assumed.step * np.abs(x))

    def activated(self, y: Array) -> Array:
        """The value of a function that lies within ±1."""
        error = self.wide.ulps(ACTIVATION_ULPS) / 2
        if self.assumed.storage == FLOAT32 and shortcut("its activations keep about 11 bits", Cause.INTERMEDIATES):
            error = FAST_TANH_ERROR / 2
        return self.stored(self.disturbed(y, lambda: error))

    def product(self, a: Array, b: Array) -> Array:
        """a·b. Its n roundings err by √n·u·(√Σt² + |S|) together, and by n/4 times u·(…) if they share a sign."""
        value, terms, assumed = np.asarray(a @ b), a.shape[-1], self.assumed
        assumed.notes.longest_sum = max(assumed.notes.longest_sum, terms)
        growth = math.sqrt(terms) if assumed.sums is Sums.TYPICAL else max(math.sqrt(terms), terms / BAND_WIDTH)
        relative = min(growth * assumed.accumulator.u, 1.0) + 2 * self._cut
        return self.disturbed(value, lambda: relative * (np.sqrt(np.square(a) @ np.square(b)) + np.abs(value)))

    def total(self, x: Array) -> Array:
        """The sum over the last axis, which is kept."""
        return self.product(x, np.ones((x.shape[-1], 1)))

    @cached_property
    def _cut(self) -> float:
        if self.assumed.storage != FLOAT32:
            return 0.0
        taken = [cut.u for cut in (TF32, BFLOAT16) if shortcut(f"its factors are cut to {cut.name}", Cause.OPERANDS)]
        return max(taken, default=0.0)


def estimate(define: Callable[[JitteredRun], Sequence[Array]]) -> list[Ball]:
    assumed = arithmetic()
    spread, is_first_look = (
        Spread(lambda noise: list(define(JitteredRun(assumed, noise))), Model()),
        assumed.sums is Sums.TYPICAL,
    )
    spread.grow(FEWEST_RUNS if is_first_look else CAREFUL_RUNS)
    values = list(map(np.asarray, spread.values))
    radii = [spread.radius(at) for at in range(len(values))]
    if not is_first_look:
        shrunk = spread.gaps(list(define(JitteredRun(assumed, Noise(Model(), 1), is_truncating=True))))
        radii = [radius + _floored(gap) for radius, gap in zip(radii, shrunk, strict=True)]
    elif assumed.accumulator.bits >= FLOAT32.bits and any(map(_is_swamped, values, radii)):
        raise NoJudgement("it amplifies rounding errors until they are as large as its results", Kind.INCONCLUSIVE)
    return [
        Ball(value).widened(radius).unbounded(np.isinf(value) | (np.isfinite(value) & ~np.isfinite(radius)))
        for value, radius in zip(values, radii, strict=True)
    ]


def _floored(gaps: Array) -> Array:
    """One run underestimates some elements, so none counts as less than its row's root mean square."""
    return np.asarray(
        np.maximum(gaps, np.hypot.reduce(finite(gaps), -1, keepdims=True, initial=0) / math.sqrt(gaps.shape[-1] or 1))
    )


def _is_swamped(value: Array, radius: Array) -> bool:
    """A gradient that has vanished is not: it is still held to being that small."""
    storage = arithmetic().storage
    largest = np.max(np.abs(value), where=np.isfinite(value), initial=0.0)
    has_vanished = largest < max(storage.smallest, Arithmetic.sound(storage).steps.smallest_normal) / storage.u
    return bool(
        value.shape[-1] > 1 and not has_vanished and np.count_nonzero(radius > largest) > MOST_LOST * value.size
    )
