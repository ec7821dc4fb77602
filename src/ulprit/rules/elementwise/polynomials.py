"""Orthogonal polynomials, from their three-term recurrences P(k+1) = a(k)·P(k) − b(k)·P(k−1)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, floating, rounded
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import library_error
from ulprit.rules.elementwise.answers import pointwise, stepped

HIGHEST_DEGREE = 2000  # chosen: trades coverage for time, since each degree is one pass over the elements
KEPT_VALUES = 2**22  # chosen: the recurrence's values that are held at once, 32 MiB of float64
STEP_ULPS = 5  # chosen: covers two products and a difference (0.5 each) and a division (2.5)
ANGLE_ULPS = 8  # chosen: for acos (4), its product with the degree, and the sine or cosine of that


@dataclass(frozen=True)
class Family:
    """A recurrence with P(0) = 1 and P(1) = `first`. `factor` is a(k), linear in x, and `lag` is b(k)."""

    first: Callable[[Array], Array]
    factor: Callable[[int, Array], Array]
    lag: Callable[[int], float]
    is_chebyshev: bool = False

    def __call__(self, x: Ball, degree: Ball, got: Array) -> Ball:
        """Degrees are cut to whole numbers, and a negative one gives 0.

        A value beyond the format's range may come out as NaN, because the recurrence then subtracts infinities.
        """
        whole = stepped(np.trunc, degree)
        points, radii, degrees = (each.ravel() for each in np.broadcast_arrays(x.value, x.radii, whole.value))
        unknown = ~(np.abs(degrees) < 2.0**63) | (degrees > HIGHEST_DEGREE) | np.isinf(points)
        degrees = np.where(unknown, 0, degrees).astype(np.int64)
        value, error = np.zeros(points.size), np.zeros(points.size)
        for n in np.unique(degrees[degrees >= 0]).tolist():
            members = np.flatnonzero(degrees == n)
            for part in np.array_split(members, 1 + members.size * n // KEPT_VALUES):
                value[part], error[part] = self._evaluate(points[part], radii[part], n)
        shape = np.broadcast_shapes(x.shape, degree.shape)
        result = rounded(value.reshape(shape), error.reshape(shape), [])
        too_large = ~(np.abs(value) <= arithmetic().storage.largest) & ~np.isnan(points)
        lost = too_large.reshape(shape) & (np.isnan(result.value) | (got.shape == shape and np.isnan(widen(got))))
        return result.unbounded(unknown.reshape(shape) | lost | (whole.radii > 0))

    def _evaluate(self, x: Array, radius: Array, n: int) -> tuple[Array, Array]:
        """P(n), and the first-order error: each step's rounding, times how much P(n) depends on that step.

        Balls would let the error grow by 1 + √2 with every step, since they cannot see that it oscillates.
        """
        values = [np.ones_like(x), self.first(x)]
        for k in range(1, n):
            values.append(self.factor(k, x) * values[k] - self.lag(k) * values[k - 1])
        if n == 0:
            return values[0], np.zeros_like(x)
        unit = library_error(STEP_ULPS)
        error, weight, later = np.zeros_like(x), np.ones_like(x), np.zeros_like(x)
        for k in range(n - 1, 0, -1):
            factor, constant = self.factor(k, x), self.factor(k, np.zeros(()))
            sizes = (np.abs(factor - constant) + np.abs(constant)) * np.abs(values[k]) + self.lag(k) * np.abs(
                values[k - 1]
            )
            moved = np.abs(self.factor(k, radius) - constant) * np.abs(values[k])
            error += np.abs(weight) * (unit * sizes + moved)
            weight, later = factor * weight - self.lag(k + 1) * later, weight
        error += np.abs(weight) * (unit * np.abs(values[1]) + 2 * radius)
        if self.is_chebyshev:
            error += _angle_error(x, n, values[n])
        if arithmetic().overflows:
            error = np.where(error / unit > arithmetic().steps.largest, np.inf, error)
        return values[n], error


def _angle_error(x: Array, n: int, value: Array) -> Array:
    """Inside (−1, 1) kernels take a wave of (n + 1)·θ, with θ = acos x, over sin θ or a wave of θ/2."""
    angle = np.arccos(x)
    return np.where(np.abs(x) < 1, library_error(ANGLE_ULPS) * (n + 1 + np.abs(value)) * angle / np.sin(angle), 0.0)


def _chebyshev(first: Callable[[Array], Array]) -> Family:
    return Family(first, lambda k, x: 2 * x, lambda k: 1.0, is_chebyshev=True)


FAMILIES = {
    "chebyshev_polynomial_t": _chebyshev(lambda x: x),
    "chebyshev_polynomial_u": _chebyshev(lambda x: 2 * x),
    "chebyshev_polynomial_v": _chebyshev(lambda x: 2 * x - 1),
    "chebyshev_polynomial_w": _chebyshev(lambda x: 2 * x + 1),
    "hermite_polynomial_h": Family(lambda x: 2 * x, lambda k, x: 2 * x, lambda k: 2.0 * k),
    "hermite_polynomial_he": Family(lambda x: x, lambda k, x: x, float),
    "laguerre_polynomial_l": Family(lambda x: 1 - x, lambda k, x: (2 * k + 1 - x) / (k + 1), lambda k: k / (k + 1)),
    "legendre_polynomial_p": Family(lambda x: x, lambda k, x: (2 * k + 1) * x / (k + 1), lambda k: k / (k + 1)),
}


def _register(name: str, family: Family, argument: Callable[[Ball], Ball]) -> None:
    @pointwise(f"special_{name}")
    def define(x: Ball, degree: Ball, *, got: list[Array]) -> Ball:
        return family(argument(floating(x)), degree, got[0])


for _name, _family in FAMILIES.items():
    _register(_name, _family, lambda x: x)
    if _family.is_chebyshev:
        _register(f"shifted_{_name}", _family, lambda x: Ball(2 * x.value, 2 * x.radius) - 1)
