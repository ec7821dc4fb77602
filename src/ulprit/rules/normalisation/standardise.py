"""What all normalisation layers share: y = (x − mean)·rstd·weight + bias, and its derivatives.

Operands broadcast against each other, and statistics keep their reduced axes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import DIVISION_ULPS, Ball, ball, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import Function, sqrt
from ulprit.numerics.sums import Axes, axes_of, finite_sizes
from ulprit.rules.reductions.blocks import Source, blockwise, count_of, itself, total_of
from ulprit.rules.reductions.moments import takes_one_pass
from ulprit.rules.rule import Expected, Outputs

ZERO, ONE = Ball(np.zeros(())), Ball(np.ones(()))


def inverse_deviation(variance: Ball, eps: float) -> Ball:
    """1/√(variance + eps), as a sum, a root and a quotient. Only the one-pass formula makes a variance negative."""
    lowest = -np.inf if takes_one_pass() else 0.0
    ulps = 1 + sqrt.ulps + DIVISION_ULPS
    result = Function(lambda value: 1 / np.sqrt(value + eps), ulps, domain=(lowest, np.inf))(variance)
    # Kernels differ on data that has no spread at all: some return zero.
    return result.unbounded(np.isinf(result.value))


def centred(x: Ball, mean: Ball) -> Ball:
    """x − mean, about to be scaled. The folded form x·scale − mean·scale rounds both products instead."""
    if mean is ZERO:
        return x
    difference = x - mean
    return Ball(difference.value, difference.radius + _folding_error(x) + 2 * _folding_error(mean))


def _folding_error(x: Ball) -> Array:
    return np.asarray(arithmetic().step * np.where(np.isfinite(x.value), x.magnitude, 0.0))


def _at_least_one(*terms: Ball) -> Array:
    """A product of such bounds holds for every partial product, however a kernel multiplies the formula out."""
    return np.asarray(np.maximum(sum(finite_sizes(each.value) for each in terms), 1.0))


def _largest() -> float:
    return arithmetic().accumulator.largest


def non_finite_alike(expected: Ball, got: Array | None) -> Ball:
    """Whether an infinite operand gives an infinity or NaN depends on how a formula is multiplied out."""
    if got is None or got.shape != expected.shape or np.isfinite(expected.value).all():
        return expected
    return where(~np.isfinite(expected.value) & ~np.isfinite(got), Ball(widen(got)), expected)


def standardised(x: Source, mean: Ball, rstd: Ball, weight: Ball | None, bias: Ball | None) -> Ball:
    """An infinite weight has no bound, since the folded form makes NaN of it."""

    def formula(x: Ball, centre: Ball, rstd: Ball, scale: Ball, shift: Ball) -> Ball:
        factor = rstd if weight is None else (rstd * scale).unbounded(np.isinf(scale.value))
        result = centred(x, centre) * factor
        if arithmetic().overflows:
            result = result.unbounded(_at_least_one(x, centre) * _at_least_one(factor) > _largest())
        return result if bias is None else result + shift.widened(_folding_error(shift))

    return blockwise(formula, [x, mean, rstd, ONE if weight is None else weight, ZERO if bias is None else bias])


@dataclass(frozen=True)
class Backward:
    """The derivatives of `standardised`, from the statistics that the forward op saved. RMS norm has mean ZERO."""

    g: Array
    x: Array
    mean: Ball
    rstd: Ball

    def total(self, axes: Axes, weight: Ball | None = None) -> Ball:
        """Σ g·weight."""
        if weight is None:
            return total_of(itself, [self.g], axes)
        return total_of(lambda g, weight: g * weight, [self.g, weight], axes)

    def projection(self, axes: Axes, weight: Ball | None = None) -> Ball:
        """Σ g·weight·(x − mean)·rstd. Folded, it is Σg·x − mean·Σg, and both sums add an error of the second's size."""
        scale = ONE if weight is None else weight

        def term(g: Ball, x: Ball, mean: Ball, rstd: Ball, scale: Ball) -> Ball:
            return g * centred(x, mean) * (rstd * scale)

        result = total_of(term, [self.g, self.x, self.mean, self.rstd, scale], axes)
        if arithmetic().overflows:
            result = result.unbounded(self._largest_partial_sum(axes, scale) > _largest())
        if self.mean is ZERO:
            return result
        offset = Ball(self.mean.value * self.rstd.value)
        folded = total_of(lambda g, a, b: Ball(g.value * a.value * b.value), [self.g, offset, scale], axes)
        return result.widened(2 * folded.radius)

    def _largest_partial_sum(self, axes: Axes, weight: Ball) -> Array:
        """Of the folded form, which may be multiplied by rstd³ before it is divided by the count."""
        terms = _at_least_one(ball(self.g)) * _at_least_one(ball(self.x), self.mean) * _at_least_one(weight)
        terms = terms * _at_least_one(self.rstd) ** 3
        return np.asarray(np.sum(terms, axes_of(terms.ndim, axes), keepdims=True))

    def of_input(self, axes: Axes, weight: Ball | None) -> Ball:
        count = count_of([self.x], axes)
        shift = ZERO if self.mean is ZERO else self.total(axes, weight) / count
        return self.without(shift, self.projection(axes, weight) / count, weight)

    def without(self, shift: Ball, projection: Ball, weight: Ball | None) -> Ball:
        """rstd·(g·weight − shift − x̂·projection), with its three terms added in any order."""

        def formula(g: Ball, x: Ball, mean: Ball, rstd: Ball, scale: Ball, shift: Ball, slope: Ball) -> Ball:
            direct, along = g * scale, centred(x, mean) * slope
            result = (direct - shift - along).widened(arithmetic().step * (direct.magnitude + along.magnitude)) * rstd
            if not arithmetic().overflows:
                return result
            folded = _at_least_one(x, mean) * _at_least_one(slope) + _at_least_one(g) * _at_least_one(scale)
            return result.unbounded((folded + _at_least_one(shift)) * _at_least_one(rstd) > _largest())

        scale = ONE if weight is None else weight
        shift = shift.widened(2 * _folding_error(shift))
        return blockwise(formula, [self.g, self.x, self.mean, self.rstd, scale, shift, projection * self.rstd])


def gradients(expected: list[Ball | None], got: Outputs) -> list[Expected]:
    return [each if each is None else non_finite_alike(each, own) for each, own in zip(expected, got, strict=False)]


def shaped(parameter: Source | None, shape: tuple[int, ...]) -> Ball | None:
    """An optional parameter in the shape in which it broadcasts. An empty tensor can stand for none."""
    if parameter is None or (parameter.size == 0 and 0 not in shape):
        return None
    return ball(parameter).reshape(shape)


def saved(statistic: Ball, got: Array | None, count: int = 1) -> Ball | None:
    """A secondary output, in the shape that the device gives it. Some leave it empty.

    It is unspecified for no data, and a running mean of data with an infinity may be NaN.
    """
    if got is None or got.size == 0 or count == 0:
        return None
    statistic = statistic.unbounded(np.isinf(statistic.value))
    return statistic.reshape(got.shape) if statistic.size == got.size else statistic
