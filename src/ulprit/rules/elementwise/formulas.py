"""Composite functions on balls, which several families of rules share."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, Operand, Radius, ball, floating, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import MP, Function, erf, exp, tanh, unbounded_at_complex_infinity
from ulprit.rules.elementwise.answers import beyond

GELU_CUBIC = 0.044715  # from PyTorch's documentation of GELU's tanh form


def _fast_relative(x: Array, y: Array) -> Array:
    """A fast exp's relative error reaches the result in full only where exp(x) is small."""
    # Metal and WGSL allow a fast exp 3 + 2|x| ULP.
    return np.asarray((3 + 2 * np.abs(x)) * 2.0**-23 * np.minimum(np.abs(y), np.exp(-np.abs(x))))


def _expit(x: Array) -> Array:
    """SciPy's gives zero where the true value is subnormal."""
    value = np.asarray(special.expit(x))
    return np.where(x < -700, np.exp(x), value) if np.any(x < -700) else value  # chosen: just before exp(−x) overflows


# exp (4 ULP), an addition (1) and a division (2.5).
_logistic = Function(_expit, 7.5, lambda x: 1 / (1 + MP.exp(-x)), fast=_fast_relative)
# exp (4 ULP), log1p (2) and an addition (1).
_softplus = Function(lambda x: np.logaddexp(0, x), 7, lambda x: MP.log1p(MP.exp(x)), fast=_fast_relative)


def sigmoid(argument: Operand) -> Ball:
    """1 / (1 + exp(−x)). Where exp(−x) overflows the true value is subnormal, and zero is accepted."""
    x = floating(argument)
    if x.is_complex:
        small = exp(where(x.value.real < 0, x, -x))
        result = where(x.value.real < 0, small, 1.0) / (1 + small)
        result = unbounded_at_complex_infinity(result, x).unbounded(
            beyond(-x.value.real, lambda top: math.log(top / 2))
        )
    else:
        result = _logistic(x)
    vanishes = x.value.real - x.radius < -math.log(arithmetic().steps.largest / 2)
    if np.any(vanishes):
        result = result.widened(np.where(vanishes, result.magnitude, 0.0))
    if shortcut("sigmoid is computed as (1 + tanh(x/2)) / 2, which cancels for negative x"):
        result = result.widened(arithmetic().ulps(tanh.ulps))
    return result


def softplus(x: Operand) -> Ball:
    """log(1 + exp(x)), accurate relative to its value in both tails."""
    result = _softplus(x)
    if shortcut("softplus is computed as log(1 + exp(x)), which loses small values of exp(x)"):
        result = result.widened(2 * arithmetic().step)
    return result


def _pow_terms(x: Array, y: Array, value: Array) -> Radius:
    """A complex power is exp(y·log x), so the absolute error of that product is a relative one of the result."""
    # A quarter of pow's 16 ULP is the logarithm's 4.
    return np.abs(y) * (1 + np.abs(np.log(x + 0j))) * np.abs(value) / 4 if np.iscomplexobj(value) else 0.0


def _fast_pow(x: Array, y: Array, value: Array) -> Array:
    # chosen: covers exp2(y·log2 x), where the fast log2 is off by 2⁻²¹ (WGSL) or by a few ULP.
    return np.asarray((np.abs(y) * (1 + 2 * np.abs(np.log2(np.abs(x))))) * 2.0**-21 * np.abs(value))


def _c_pow(x: Array, y: Array) -> Array:
    """np.power takes a square root for a constant 1/2, which differs at −∞."""
    if not np.ndim(y) and y in (2, 3) and x.dtype == np.float64:  # pow itself is slow on negative numbers
        return np.asarray(x * x if y == 2 else x * x * x)
    return np.asarray((np.float_power if np.any(y == 0.5) else np.power)(x, y))


_pow = Function(_c_pow, 16, MP.power, (0.0, np.inf), _fast_pow, _pow_terms)  # 16 ULP in OpenCL and Metal


def power(base: Operand, exponent: Operand) -> Ball:
    """C's pow. For two integers the result is an integer, and a negative power is cut toward zero."""
    x, y = ball(base), ball(exponent)
    if x.is_integer and y.is_integer:
        x, y = Ball(widen(x.value)), Ball(widen(y.value))
        magnitude = np.power(x.value, np.where(y.value < 0, y.value & 1, y.value))
        result = Ball(np.where((y.value < 0) & (np.abs(x.value) != 1), 0, magnitude))
        return result.unbounded((y.value < 0) & (x.value == 0))
    result = _pow(x, y)
    if result.is_complex:  # log 0 is infinite, and libraries disagree on what follows
        undefined = (x.value == 0) & ~(y.value.real > 0)
        return result.unbounded(undefined | beyond(y.magnitude, lambda top: top / math.log(top)))
    return result


_normal_cdf = Function(special.ndtr, 1, MP.ncdf)  # chosen: 1 ULP for the sum; erf's error is added below


def normal_cdf(x: Operand) -> Ball:
    """(1 + erf(x/√2)) / 2, with an absolute error of half of erf's 16 ULP at 1.

    Vendors add erf to 1, so the left tail has no relative accuracy, and vector code builds erf itself
    as one minus something.
    """
    return _normal_cdf(x).widened(arithmetic().ulps(erf.ulps) / 2)


def gelu_tanh_argument(x: Ball) -> Ball:
    return math.sqrt(2 / math.pi) * (x + GELU_CUBIC * (x * x * x))


def gelu(argument: Operand, approximate: str = "none") -> Ball:
    """x·Φ(x), or its tanh form. At −∞ the formula gives NaN and the limit is 0."""
    x = floating(argument)
    gate = 0.5 * (1 + tanh(gelu_tanh_argument(saturated(x)))) if approximate == "tanh" else normal_cdf(x)
    return (x * gate).unbounded(np.isneginf(x.value) | beyond(x.value, lambda top: top / 2))


def saturated(x: Ball, limit: float = 40.0) -> Ball:  # chosen: the tanh form saturates well before 40
    """x, cut off where a gate is 0 or 1 to every digit of float64, so that its powers cannot overflow."""
    return Ball(np.clip(x.value, -limit, limit), x.radius)
