"""Vector norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import Ball, ball, floating, where
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import Function, sqrt
from ulprit.numerics.sums import Axes
from ulprit.rules.reductions.blocks import Formula, Source, extreme_size_of, squeezed, total_of
from ulprit.rules.reductions.moments import squared_size
from ulprit.rules.reductions.totals import SUM
from ulprit.rules.rule import Witness, rule
from ulprit.verdicts import Cause

POW_ULPS = 16  # OpenCL and Metal
# PyTorch adds this to a norm before it divides by it, and does not document that.
RENORM_GUARD = 1e-7


def size_to_the(x: Ball, p: float) -> Ball:
    """|x|ᵖ. The rounding of p itself adds a relative error of u·|log |x|ᵖ|."""
    if p in (1, 2):
        return abs(x) if p == 1 else squared_size(x)
    if p == 0.5:
        return sqrt(abs(x))
    power = Function(lambda size: size**p, POW_ULPS, domain=(0.0, np.inf))(abs(x))
    return power.widened(arithmetic().step * np.abs(power.value * np.log(power.value)))


def norm_of(term: Formula, operands: Sequence[Source], p: float, axes: Axes) -> Ball:
    """The p-norm of `term(*operands)`.

    Where the sum of powers leaves the working range, the terms are scaled by the dominant one, as in BLAS.
    """
    if math.isinf(p):
        return extreme_size_of(term, operands, axes, largest=p > 0)
    if p == 0:
        return total_of(lambda *parts: Ball(np.asarray(term(*parts).value != 0, np.float64)), operands, axes)
    powers = total_of(lambda *parts: size_to_the(term(*parts), p), operands, axes)
    work = Arithmetic.sound(arithmetic().storage).steps
    beyond = (powers.value < work.smallest_normal) | (powers.value + powers.radius > work.largest)
    if p == 1 or not beyond.any():
        return size_to_the(powers, 1 / p)
    dominant = extreme_size_of(term, operands, axes, largest=p > 0).value
    beyond &= np.isfinite(dominant) & (dominant > 0)
    scale = Ball(np.where(beyond, dominant, 1.0))
    scaled = total_of(lambda scale, *parts: size_to_the(term(*parts) / scale, p), [scale, *operands], axes)
    unscaled = shortcut(f"it does not scale its terms, whose powers leave the range of {work.name}", Cause.OVERFLOW)
    return (size_to_the(scaled, 1 / p) * scale).unbounded(beyond & unscaled)


@rule("linalg_vector_norm", "norm", witness=SUM)
def norm(x: Array, p: float | None, dim: Axes = None, keepdim: bool = False) -> Ball:
    return squeezed(norm_of(floating, [x], 2 if p is None else p, dim), dim, keepdim)


@rule("linalg__powsum", witness=SUM)
def power_sum(x: Array, p: float, dim: Axes = None, keepdim: bool = False) -> Ball:
    return squeezed(total_of(lambda x: size_to_the(floating(x), p), [x], dim), dim, keepdim)


@rule("_foreach_norm")
def norm_of_each(x: Array, p: float, dtype: object) -> Ball:
    return norm(x, p)


@rule("_foreach_powsum")
def power_sum_of_each(x: Array, p: float, dtype: object) -> Ball:
    return power_sum(x, p)


@rule("dist", witness=Witness(factors=(0,), zeros=(1,)))
def dist(x: Array, other: Array, p: float) -> Ball:
    return squeezed(norm_of(lambda a, b: floating(a) - b, [x, other], p, None), None)


def other_axes(x: Source, dim: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != dim % x.ndim]


@rule("renorm")
def renorm(x: Ball, p: float, dim: int, limit: float) -> Ball:
    size = norm_of(floating, [x], p, other_axes(x, dim))
    factor = where(size > limit, (limit / (size + RENORM_GUARD)).or_else(limit / size), ball(1.0))
    return x * factor.unbounded(np.isinf(size.radius))
