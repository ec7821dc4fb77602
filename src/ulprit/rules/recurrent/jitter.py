"""Allowances for ops that chain many matrix products, where a ball's radius would grow exponentially.

The definition is evaluated once exactly, and a few times more with every step disturbed by its own rounding error.
An element's allowance is six times the spread of those runs, which is floored at the spread along its last axis
because a few runs underestimate some elements. This is an estimate and no bound: it takes roundings to be
independent. So a second look makes more runs, and adds one in which every rounding goes toward zero.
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
from ulprit.numerics.sums import BAND_WIDTH
from ulprit.verdicts import Cause, Kind

FIRST_RUNS, CAREFUL_RUNS = 3, 8
SPREADS = 6
ACTIVATION_ULPS = 5  # of tanh in OpenCL and Metal, counted at 1 because a sigmoid may be built from it
FAST_TANH_ERROR = 2.0**-11  # CUDA's intrinsic; in 16 bits it is no worse than storing the result
MOST_LOST = 0.1  # the share of an output that may be swamped by its allowance


@dataclass(frozen=True)
class Run:
    """One evaluation. `direction` gives each error's sign and share of its bound; the exact run has none."""

    assumed: Arithmetic
    direction: Callable[[Array], Array] | None = None

    @cached_property
    def wide(self) -> Arithmetic:
        """That of library functions and reductions, which work in float32 or wider."""
        return Arithmetic.sound(self.assumed.storage)

    def disturbed(self, x: Array, bound: Callable[[], Array | float]) -> Array:
        if self.direction is None:
            return x
        error = self.direction(x) * bound()
        return np.asarray(x + (error if np.isfinite(np.sum(error)) else np.where(np.isfinite(error), error, 0.0)))

    def stored(self, x: Array) -> Array:
        """A result that kernels write to memory in the data's format."""
        storage = self.assumed.storage
        smallest = storage.smallest_normal if self.assumed.flushes else storage.smallest
        smallest = max(smallest, self.wide.steps.smallest_normal)
        if self.assumed.overflows and self.direction is not None:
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


def estimate(define: Callable[[Run], Sequence[Array]]) -> list[Ball]:
    assumed, random = arithmetic(), np.random.default_rng(0)

    def at_random(x: Array) -> Array:
        return np.asarray(2 * random.random(x.shape, np.float32) - 1)

    values = define(Run(assumed))
    is_first_look = assumed.sums is Sums.TYPICAL
    runs = FIRST_RUNS if is_first_look else CAREFUL_RUNS
    squares = [np.zeros(value.shape) for value in values]
    # In units of each row's size, so that the squares neither overflow nor vanish.
    units = [_row_maximum(value) for value in values]
    for _ in range(runs):
        for square, value, unit, other in zip(squares, values, units, define(Run(assumed, at_random)), strict=True):
            square += np.square((other - value) / unit)
    radii = [SPREADS * unit * np.sqrt(_floored(square / runs)) for square, unit in zip(squares, units, strict=True)]
    if not is_first_look:
        shrunk = define(Run(assumed, lambda x: -np.sign(x)))
        for radius, value, unit, other in zip(radii, values, units, shrunk, strict=True):
            radius += unit * np.sqrt(_floored(np.square((other - value) / unit)))
    elif assumed.accumulator.bits >= FLOAT32.bits and any(map(_is_swamped, values, radii)):
        raise NoJudgement("it amplifies rounding errors until they are as large as its results", Kind.INCONCLUSIVE)
    return [
        Ball(value).widened(radius).unbounded(np.isinf(value) | (np.isfinite(value) & np.isnan(radius)))
        for value, radius in zip(values, radii, strict=True)
    ]


def _row_maximum(value: Array) -> Array:
    largest = np.max(np.abs(value), -1, keepdims=True, where=np.isfinite(value), initial=0.0)
    return np.where(largest > 0, largest, 1.0)


def _floored(squares: Array) -> Array:
    known = np.isfinite(squares)
    mean = np.sum(squares, -1, keepdims=True, where=known) / np.maximum(known.sum(-1, keepdims=True), 1)
    return np.asarray(np.maximum(squares, mean))


def _is_swamped(value: Array, radius: Array) -> bool:
    """A gradient that has vanished is not: it is still held to being that small."""
    storage = arithmetic().storage
    largest = np.max(np.abs(value), where=np.isfinite(value), initial=0.0)
    has_vanished = largest < max(storage.smallest, Arithmetic.sound(storage).steps.smallest_normal) / storage.u
    return bool(
        value.shape[-1] > 1 and not has_vanished and np.count_nonzero(radius > largest) > MOST_LOST * value.size
    )
