"""Sums and products, and their scans."""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, ball, floating, rounded, where
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.sums import Axes, accumulate, accumulation_error, axes_of
from ulprit.rules.reductions.blocks import Formula, blockwise, itself, mean_of, squeezed, total_of
from ulprit.rules.rule import Outputs, Witness, rule
from ulprit.verdicts import Cause, Kind

SUM = Witness(factors=(0,))


def _as_result_type(x: Array, result: Array) -> tuple[Formula, list[Array]]:
    """These ops convert their input to the result's type first. Gives what is left to do, and to which array."""
    if np.iscomplexobj(x) and result.dtype.kind not in "cb":
        x = x.real
    if is_float(result):
        return floating, [x]
    if is_float(x) and result.dtype.kind != "b":
        limits, whole = np.iinfo(result.dtype), np.trunc(widen(x))
        if not np.all((whole >= limits.min) & (whole < limits.max + 1)):
            raise NoJudgement("converting these values to integers is unspecified", Kind.INCONCLUSIVE)
    return itself, [x.astype(result.dtype) if is_float(x) or result.dtype.kind == "b" else x]


@rule("sum", witness=SUM)
def sum_(x: Array, dim: Axes = None, keepdim: bool = False, *, got: Outputs) -> Ball:
    return squeezed(total_of(*_as_result_type(x, got[0]), dim), dim, keepdim)


@rule("mean", witness=SUM)
def mean(x: Array, dim: Axes = None, keepdim: bool = False, *, got: Outputs) -> Ball:
    return squeezed(mean_of(*_as_result_type(x, got[0]), dim), dim, keepdim)


@rule("nansum", witness=SUM)
def nansum(x: Array, dim: Axes, keepdim: bool, *, got: Outputs) -> Ball:
    return sum_(np.where(np.isnan(x), np.zeros((), x.dtype), x), dim, keepdim, got=got)


@rule("trace", witness=SUM)
def trace(x: Array, *, got: Outputs) -> Ball:
    return sum_(np.diagonal(x), got=got)


def positions(x: Ball | Array, axis: int) -> Array:
    """0, 1, 2, … along one axis, in a shape that broadcasts against `x`."""
    return np.arange(x.shape[axis]).reshape(-1, *(1,) * (x.ndim - 1 - axis % x.ndim))


@rule("cumsum", witness=SUM)
def cumsum(x: Array, dim: int, *, got: Outputs) -> Ball:
    convert, operands = _as_result_type(np.atleast_1d(x), got[0])

    def scan(rows: Ball) -> Ball:
        return accumulate(lambda array: np.cumsum(array, dim), convert(rows), positions(rows, dim) + 1, in_place=True)

    return blockwise(scan, operands, axes_of(max(x.ndim, 1), dim)).reshape(x.shape)


def _times_power_of_two(value: Array, exponent: Array) -> Array:
    result = np.ldexp(value.real, exponent).astype(value.dtype)
    if np.iscomplexobj(value):
        result.imag = np.ldexp(value.imag, exponent)
    return np.asarray(result)


def running_product(x: Ball, axis: int) -> Ball:
    """Each multiplication adds a rounding to the relative error, so n factors err as a sum of n terms and size one.

    A partial product below the normal range adds an absolute error. Only as a shortcut may later factors
    magnify that, or may a partial product overflow. The reference keeps its exponent apart, and does neither.
    """
    if x.is_integer:
        return Ball(np.cumprod(x.value, axis))
    current, factors = arithmetic(), positions(x, axis) + 1
    logs = np.nan_to_num(np.log2(x.magnitude), posinf=0, neginf=0)
    exponents = np.rint(np.cumsum(logs, axis)).astype(np.int64)
    scaled = np.cumprod(_times_power_of_two(x.value, -np.diff(exponents, axis=axis, prepend=0)), axis)
    value = _times_power_of_two(scaled, exponents)

    one = np.ones((), value.dtype)
    relative = accumulation_error(factors, one, lambda power: np.asarray(float(power == 1)), in_place=True)
    relative = relative + np.cumsum(np.where(x.radii > 0, x.radius / x.magnitude, 0.0), axis)
    product = rounded(value, np.abs(value) * np.expm1(relative) + factors * current.underflow * (scaled != 0), [])
    if shortcut("a partial product leaves the range of its format", Cause.OVERFLOW):
        growth, decay = np.cumsum(np.maximum(logs, 0), axis), np.cumsum(np.minimum(logs, 0), axis)
        underflows = decay < math.log2(current.steps.smallest_normal)
        product = product.widened(np.where(underflows, factors * np.exp2(growth + math.log2(current.underflow)), 0.0))
        return product.unbounded((growth >= math.log2(current.steps.largest)) | (underflows & np.isinf(value)))
    if not x.is_complex:
        return product
    # Once a part is infinite, complex products go on to NaN or to infinity as the formula happens to.
    return where(np.isfinite(scaled), product, Ball(np.asarray(complex(np.nan, np.nan))))


@rule("cumprod")
def cumprod(x: Array, dim: int, *, got: Outputs) -> Ball:
    convert, (factors,) = _as_result_type(np.atleast_1d(x), got[0])
    return running_product(convert(ball(factors)), dim).reshape(x.shape)


@rule("prod")
def prod(x: Array, dim: int | None = None, keepdim: bool = False, *, got: Outputs) -> Ball:
    along = axes_of(x.ndim, dim)
    kept = [1 if axis in along else length for axis, length in enumerate(x.shape)]
    rows = np.moveaxis(x, along[0], -1) if len(along) == 1 else x.reshape(-1)
    product = cumprod(rows, -1, got=got)[..., -1].reshape(kept) if x.size else Ball(np.ones(kept, np.int64))
    return squeezed(product, dim, keepdim)
