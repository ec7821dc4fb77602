"""Elementary functions. Each ULP figure is the largest that CUDA, OpenCL, Metal, HIP or SLEEF documents."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ulprit.numerics import functions
from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import MP, Function, beside_complex_one, exp, exp2, library_error, log, log1p, sin
from ulprit.numerics.noise import finite
from ulprit.rules.elementwise.answers import binary, pointwise, unary

for _op in ("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "erfc"):
    unary(getattr(functions, _op), _op)

_UNIT = (-1.0, 1.0)  # a domain
unary(Function(np.arcsin, 4, MP.asin, _UNIT), "asin")
unary(Function(np.arccos, 4, MP.acos, _UNIT, terms=beside_complex_one), "acos")
unary(Function(np.arctan, 5, MP.atan), "atan")
unary(Function(np.arcsinh, 4, MP.asinh), "asinh")
unary(Function(np.arccosh, 4, MP.acosh, (1.0, np.inf), terms=beside_complex_one), "acosh")
unary(Function(np.arctanh, 5, MP.atanh, _UNIT), "atanh")
binary(functions.atan2, "atan2")
binary(functions.hypot, "hypot")


def _hyperbolic(function: Function, x: Ball) -> Ball:
    """XLA halves exp(±x) inside the exponent, to reach further. Rounding that sum adds step·(|x| + log 2)·|y|."""
    result = function(x)
    if shortcut("it takes exp of a rounded x + log ½"):
        return result.widened(finite(library_error(1) * (floating(x).magnitude + math.log(2)) * result.magnitude))
    return result


unary(partial(_hyperbolic, Function(np.sinh, 4, MP.sinh)), "sinh")
unary(partial(_hyperbolic, Function(np.cosh, 4, MP.cosh)), "cosh")

# A fast tan is sin/cos, each off by ε = 2⁻¹¹ (WGSL), which gives ε·(1 + |y|)/|cos x| ≤ ε·(1 + |y|)².
_tan = Function(np.tan, 6, MP.tan, fast=lambda x, y: 2.0**-11 * (1 + np.abs(y)) ** 2)


@pointwise("tan")
def tan(argument: Ball) -> Ball:
    """An integer is rounded when it is converted, and a pole may lie within that rounding."""
    x = floating(argument)
    return _tan(x) if x.is_exact else _tan(x).unbounded(np.abs(np.cos(x.value)) < x.radius)


@pointwise("erf")
def erf(x: Ball) -> Ball:
    if shortcut("erf is computed as one minus a polynomial times exp(−x²), which cancels for small x"):
        return functions.erf(x).widened(arithmetic().ulps(functions.erf.ulps))
    return functions.erf(x)


@pointwise("sinc")
def sinc(x: Ball) -> Ball:
    """sin(πx) / (πx), with πx rounded. At infinity the formula gives NaN and the limit is 0."""
    angle = math.pi * floating(x)
    return where(x.value == 0, 1.0, sin(angle) / angle).unbounded(np.isinf(angle.value))


def _times_logarithm(x: Ball, y: Ball, logarithm: Ball) -> Ball:
    return where(x.equals(0) & Ball(~np.isnan(y.value)), 0.0, x * logarithm)


binary(lambda x, y: _times_logarithm(x, y, log(y)), "xlogy")
binary(lambda x, y: _times_logarithm(x, y, log1p(y)), "special_xlog1py")
unary(lambda x: where(x < 0, -np.inf, -_times_logarithm(x, x, log(x))), "special_entr")


def _log_add_exp(x: Ball, y: Ball, exponential: Function, log_of_base: float) -> Ball:
    x, y = floating(x), floating(y)
    first = x.value.real > y.value.real
    high, low = where(first, x, y), where(first, y, x)
    result = high + log1p(exponential(low - high)) / log_of_base
    if result.is_complex:
        return functions.unbounded_at_complex_infinity(result, x, y)
    # The smaller term vanishes, however far the difference is beyond the format's range.
    # chosen: 2⁻²⁰⁰⁰ is zero even in float64.
    vanishes = (low.value - high.value < -2000) | (np.isinf(high.value) & (high.value == low.value))
    return where(vanishes, high, result)


@pointwise("logaddexp")
def log_add_exp(x: Ball, y: Ball, *, got: list[Array]) -> Ball:
    """The imaginary part of a complex result is defined up to whole turns."""
    result = _log_add_exp(x, y, exp, 1.0)
    if not result.is_complex or result.shape != got[0].shape:
        return result
    turns = np.nan_to_num(np.rint((widen(got[0]) - result.value).imag / math.tau), posinf=0, neginf=0)
    return result + np.asarray(1j * math.tau * turns)


binary(lambda x, y: _log_add_exp(x, y, exp2, math.log(2)), "logaddexp2")
