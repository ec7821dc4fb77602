"""Sparse linear maps along the last axes of an array, one map for each axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from ulprit.numerics.ball import Ball, rounded
from ulprit.numerics.formats import Array
from ulprit.numerics.sums import accumulate, accumulation_error


@dataclass(frozen=True)
class Taps:
    """Output `targets[t]` receives `weights[t]` times input `sources[t]`. `shape` counts outputs and inputs."""

    targets: Array
    sources: Array
    weights: Ball
    shape: tuple[int, int]

    @staticmethod
    def from_table(sources: Array, used: Array | bool, size: int, weights: Ball | None = None) -> Taps:
        """From arrays with one row for each output. Weights are 1 by default."""
        used = np.broadcast_to(used, sources.shape)
        targets = np.nonzero(used)[0]
        chosen = Ball(np.ones(targets.size, np.int64)) if weights is None else weights[used]
        return Taps(targets, sources[used], chosen, (len(sources), size))

    @staticmethod
    def from_ranges(starts: Array, stops: Array, size: int) -> Taps:
        sources = starts[:, None] + np.arange(np.max(stops - starts, initial=0))
        return Taps.from_table(sources, (sources >= 0) & (sources < np.minimum(stops, size)[:, None]), size)

    def with_idle_taps(self, targets: Array, source: int) -> Taps:
        zeros = np.zeros(targets.size)
        weights = Ball(np.append(self.weights.value, zeros), np.append(self.weights.radii, zeros))
        sources = np.append(self.sources, np.full(targets.size, source))
        return Taps(np.append(self.targets, targets), sources, weights, self.shape)

    @property
    def transposed(self) -> Taps:
        return Taps(self.sources, self.targets, self.weights, (self.shape[1], self.shape[0]))

    @property
    def counts(self) -> Array:
        return np.bincount(self.targets, minlength=self.shape[0])

    def along(self, axis: int, weights: Array, x: Array) -> Array:
        """The map with other weights, applied to one axis."""
        front = np.moveaxis(x, axis, 0)
        matrix = sparse.coo_array((weights, (self.targets, self.sources)), self.shape)
        result: Array = matrix @ front.reshape(len(front), np.prod(front.shape[1:], dtype=int))
        return np.moveaxis(result.reshape(self.shape[0], *front.shape[1:]), 0, axis)


def outer_product(factors: Sequence[Array]) -> Array:
    return np.asarray(reduce(np.multiply.outer, factors))


def _applied(maps: Sequence[Taps], x: Array, weights: Callable[[Ball], Array]) -> Array:
    for axis, taps in enumerate(maps, -len(maps)):
        x = taps.along(axis, weights(taps.weights), x)
    return x


def plain_sum(maps: Sequence[Taps], x: Ball, in_place: bool = False) -> Ball:
    """For maps whose weights are all 1."""
    terms = outer_product([taps.counts for taps in maps])
    return accumulate(lambda array: _applied(maps, array, lambda weights: weights.value), x, terms, in_place)


def weighted_sum(maps: Sequence[Taps], x: Ball, in_place: bool = False) -> Ball:
    """One sum over the taps of all axes, whose error also covers taking the axes in turn.

    Each axis turns sizes m and radii r into |w|·m and |w|·r + rw·(m + r), for weights w with radii rw.
    NaN must arrive through any weight that cannot be zero. Where a weight that may be zero meets NaN, or any
    meets infinity, there is no bound: 0·∞ and a + t·(b − a) are both lawful ways to NaN.
    """
    finite = np.isfinite(x.value)
    values = x.value if finite.all() else np.where(finite, x.value, 0)
    value = _applied(maps, values, lambda weights: weights.value)
    sizes = magnitudes = np.abs(values)
    carried = x.radii
    for axis, taps in enumerate(maps, -len(maps)):
        weights = taps.weights
        carried = taps.along(axis, weights.magnitude, carried) + taps.along(axis, weights.radii, sizes + carried)
        sizes = taps.along(axis, weights.magnitude, sizes)

    def power_sum(power: int) -> Array:
        return sizes if power == 1 else _applied(maps, magnitudes**power, lambda weights: weights.magnitude**power)

    own = accumulation_error(outer_product([taps.counts for taps in maps]), value, power_sum, in_place)
    result = rounded(value, carried + own, []).unbounded(~np.isfinite(value))  # the reference has overflowed
    if finite.all():
        return result
    touched = _applied(maps, 1.0 * ~finite, lambda weights: np.ones(weights.shape)) > 0
    lost = _applied(maps, 1.0 * np.isnan(x.value), lambda weights: 1.0 * (weights.magnitude > weights.radius)) > 0
    return Ball(np.where(lost, np.nan, value), np.where(lost, 0.0, result.radius)).unbounded(touched & ~lost)
