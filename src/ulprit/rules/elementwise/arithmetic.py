"""Sums, products, quotients and powers of elements, and the parts of complex numbers."""

from __future__ import annotations

import math

import numpy as np

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, ball, floating, maximum, rounded, where
from ulprit.numerics.formats import Array, complex_of, widen
from ulprit.numerics.functions import atan2, cos, rsqrt, sin, sqrt, unbounded_at_complex_infinity
from ulprit.rules.elementwise.answers import (
    Value,
    beyond,
    binary,
    common_type,
    exactly,
    intermediate,
    pointwise,
    promoted,
    unary,
    wrapped,
)
from ulprit.rules.elementwise.formulas import power
from ulprit.rules.rule import Property


def _product(a: Ball, b: Ball) -> Ball:
    return intermediate(a * b, a, b)


def _times(factor: Value, x: Value) -> Ball:
    return ball(x) if np.all(factor == 1) else _product(ball(factor), ball(x))


@pointwise("add")
def add(x: Value, y: Value, alpha: Value = 1) -> Ball:
    if np.any(alpha != 1) and common_type(x, y).kind == "b":
        alpha = alpha != 0
    return wrapped(ball(x) + _times(alpha, y), x, y)


@pointwise("sub")
def subtract(x: Value, y: Value, alpha: Value = 1) -> Ball:
    return wrapped(ball(x) - _times(alpha, y), x, y)


@pointwise("rsub")
def subtract_from(x: Value, y: Value, alpha: Value = 1) -> Ball:
    return subtract(y, x, alpha)


@pointwise("_add_relu")
def add_relu(x: Value, y: Value, alpha: Value = 1) -> Ball:
    return maximum(add(x, y, alpha), 0)


@pointwise("mul")
def multiply(x: Value, y: Value) -> Ball:
    return wrapped(ball(x) * ball(y), x, y)


def divide(x: Ball, y: Ball) -> Ball:
    return unbounded_at_complex_infinity(x / y, x, y)


@pointwise("addcmul")
def add_product(x: Ball, a: Ball, b: Ball, value: Value = 1) -> Ball:
    """The order of the factors decides what underflows or overflows, and kernels use both."""
    if x.is_integer and a.is_integer and b.is_integer:
        value = int(np.asarray(value).real)
    if np.all(value == 1):
        return x + _product(a, b)
    return x + _product(ball(value) * a, b).or_else(ball(value) * (a * b))


@pointwise("addcdiv")
def add_quotient(x: Ball, a: Ball, b: Ball, value: Value = 1) -> Ball:
    return x + divide(ball(value) * a, b).or_else(ball(value) * divide(a, b))


@pointwise("lerp")
def interpolate(start: Ball, end: Ball, weight: Ball) -> Ball:
    """Kernels step from the start, or from the nearer end, which differs in what cancels and at infinities."""
    span = intermediate(end - start, end, start)
    forward = start + _product(weight, span)
    if shortcut("it steps back from the end although the weight is small, which cancels"):
        return forward.or_else(end - span * (1 - weight))
    if np.all(weight.magnitude < 0.5):
        return forward
    return where(weight.magnitude < 0.5, forward, (end - span * (1 - weight)).or_else(forward))


@pointwise("pow")
def raise_to(x: Value, y: Value) -> Ball:
    """For a constant exponent of ±1/2 kernels take a root, which differs from pow at −0 and −∞."""
    base = promoted(x, y)[0] if isinstance(x, int) and common_type(x, y).kind in "iu" else x  # a number may wrap
    result = wrapped(power(base, y), x, y)
    if np.ndim(y) == 0 and y in (0.5, -0.5):
        return result.or_else(sqrt(x) if y == 0.5 else rsqrt(x))
    if np.ndim(y) == 0 and y == -2:  # as 1 / x²
        return result.unbounded(beyond(ball(x).magnitude, lambda top: math.sqrt(top / 2)))
    return result


@pointwise("ldexp")
def scale_by_power_of_two(x: Ball, exponent: Ball) -> Ball:
    """x·2ᵉ. An integer e only moves the exponent of x, so 2ᵉ must not overflow or underflow on its own.

    For a floating-point e the documented formula is a product with a power, and that may.
    """
    x = floating(x)
    if x.is_complex or exponent.is_complex:
        return x * power(2 + 0j, exponent)
    # chosen: 4096 is more than the whole span of float64's exponents.
    whole = np.clip(np.nan_to_num(np.trunc(exponent.value)), -4096, 4096).astype(np.int64)
    if exponent.is_integer:
        return rounded(np.ldexp(x.value, whole), np.ldexp(x.radius, whole), [])
    mantissa, shift = np.frexp(x.value)
    rest = Ball(np.where(np.isfinite(exponent.value), np.modf(exponent.value)[0], exponent.value), exponent.radius)
    part = Ball(mantissa, np.ldexp(x.radius, -shift)) * power(2.0, rest)
    result = rounded(np.ldexp(part.value, whole + shift), np.ldexp(part.radius, whole + shift), [])
    return result.unbounded(beyond(exponent.magnitude, lambda top: math.log2(top) - 2))


@pointwise("frexp")
def split_exponent(x: Array) -> tuple[Array, Ball]:
    mantissa, exponent = np.frexp(widen(x))
    return mantissa, Ball(exponent.astype(np.int64)).unbounded(~np.isfinite(mantissa))


@pointwise("nextafter")
def next_after(x: Value, toward: Value) -> Array:
    return np.asarray(np.nextafter(*promoted(x, toward)))


def _with_sign_bits(result: Ball, got: list[Array]) -> tuple[Ball | Array, Property]:
    """For ops that exist to set the sign, −0 is not 0."""
    signs = np.where(np.isnan(result.value), np.signbit(widen(got[0])), np.signbit(result.value))
    return exactly(result), Property("its sign bits", np.signbit(widen(got[0])), signs)


@pointwise("copysign")
def copy_sign(x: Ball, sign: Ball, *, got: list[Array]) -> tuple[Ball | Array, Property]:
    x = floating(x)
    result = Ball(np.asarray(np.copysign(x.value, sign.value)), x.radius)
    # Converting a NaN may change its sign bit.
    return _with_sign_bits(
        where(np.isnan(sign.value), Ball(np.copysign(x.value, widen(got[0])), x.radius), result), got
    )


@pointwise("sign", "sgn")
def sign(x: Ball) -> Ball:
    """PyTorch gives NaN the sign 0 on every device and NumPy gives NaN, so both pass."""
    if x.is_complex:
        scale = np.maximum(np.abs(x.value.real), np.abs(x.value.imag))
        unit = Ball(x.value.real / scale + 1j * (x.value.imag / scale), x.radius / scale)
        # The modulus is rounded at the size of x, where it may be subnormal.
        direction = (unit / abs(unit)).widened(arithmetic().underflow / scale)
        return unbounded_at_complex_infinity(where(x.value == 0, 0.0, direction), x)
    return where(x > 0, 1, where(x < 0, -1, 0)).unbounded(np.isnan(x.value))


@pointwise("angle")
def angle(x: Ball) -> Ball:
    if x.is_complex:
        return atan2(x.imag, x.real)
    return where(np.isnan(x.value), np.nan, where(x < 0, math.pi, 0.0))


def _from_parts(real: Ball, imag: Ball) -> Ball:
    return Ball(complex_of(real.value, imag.value), real.radius + imag.radius)


unary(lambda x: exactly(-x), "neg")
unary(lambda x: exactly(abs(x)), "abs")
unary(lambda x: divide(ball(1.0), x), "reciprocal")
unary(lambda x: x * (math.pi / 180), "deg2rad")
unary(lambda x: x * (180 / math.pi), "rad2deg")
unary(lambda x: exactly(x.conj()), "conj_physical", "_conj_physical")
binary(lambda real, imag: exactly(_from_parts(real, imag)), "complex")
binary(lambda length, angle: _from_parts(length * cos(angle), length * sin(angle)), "polar")
