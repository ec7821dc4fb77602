"""MATLAB's integers: the true result is rounded, with ties away from zero, and stops at the ends of its class."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ulprit.commands.compare.matlab_numbers import Quotient, half_away
from ulprit.numerics.formats import Array, DType, is_float
from ulprit.rules.rule import Outputs, Rule

LARGEST_IN_DOUBLE = 2**52  # below it, a double holds halves too
LARGEST_EXPONENT = 64  # beyond it, a power of 2 or more saturates


def _saturated(values: Array, dtype: DType) -> Array:
    """From doubles. NaN becomes 0."""
    limits, whole = np.iinfo(dtype), half_away(np.nan_to_num(values))
    inside = np.clip(whole, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype)
    return np.where(whole >= limits.max, dtype.type(limits.max), inside)


def _nearest(true: Fraction | int, dtype: DType) -> int:
    limits, size = np.iinfo(dtype), int(abs(Fraction(true)) + Fraction(1, 2))
    return int(min(max(size if true > 0 else -size, limits.min), limits.max))


def _arithmetic(function: Callable[..., Any], x: Array, y: Array | None = None, *, got: Outputs) -> Array:
    """In doubles. The 64-bit classes are computed as if with 64 significant bits, so a near tie may go either way.

    Octave keeps only a double's precision in their products, quotients and powers with a double.
    """
    result = got[0]
    operands = [np.broadcast_to(each, result.shape) for each in (x, y) if each is not None]
    doubles = [each.astype(np.float64) for each in operands]
    if function is operator.pow and not is_float(operands[1]):  # a double could lose an exponent's last bit
        doubles[1] = np.where(np.abs(doubles[1]) > 2**20, np.copysign(2**20, doubles[1]) + operands[1] % 2, doubles[1])
    expected = _saturated(value := np.asarray(function(*doubles)), result.dtype)
    if function is operator.pow:  # Octave cuts a negative power of an integer to zero
        expected = np.where((doubles[1] < 0) & (np.abs(doubles[0]) > 1) & (result == 0), result, expected)
    if result.itemsize < 8:
        return expected
    is_large = np.any([np.abs(each) > LARGEST_IN_DOUBLE for each in (value, *doubles)], 0)
    in_reach = np.isfinite(value) & ((function is not operator.pow) | (np.abs(doubles[-1]) <= LARGEST_EXPONENT))
    is_rounded = any(map(is_float, operands)) and function not in (operator.add, operator.sub)
    for at in np.flatnonzero((is_large | (expected != result)) & in_reach):
        with suppress(OverflowError):  # an infinite divisor
            true = Fraction(function(*(Fraction(each.flat[at].item()) for each in operands)))
            slack = abs(true) / 2 ** (50 if is_rounded else 63) if is_rounded or true.denominator > 1 else 0
            low, high = (_nearest(true + side * slack, result.dtype) for side in (-1, 1))
            expected.flat[at] = result.flat[at] if low <= int(result.flat[at]) <= high else _nearest(true, result.dtype)
    return expected


def _remainder(kind: Quotient, x: Array, y: Array, *, got: Outputs) -> Array:
    """Both operands are converted first. mod(x, 0) is x, and rem(x, 0) is 0."""
    a, b = (_saturated(each, got[0].dtype) if is_float(each) else each.astype(got[0].dtype) for each in (x, y))
    return np.where(b == 0, a, np.remainder(a, b)) if kind is Quotient.FLOORED else np.asarray(np.fmod(a, b))


def _scans(combine: Callable[[int, int], int], x: Array, axis: int, dtype: DType) -> Iterator[Array]:
    """MATLAB does not say whether only the result saturates or, as in Octave, each step."""

    def scan(low: int, high: int) -> Array:
        step = np.frompyfunc(lambda a, b: min(max(combine(a, b), low), high), 2, 1)
        return np.asarray(step.accumulate(x.astype(object), axis))

    limits, far = np.iinfo(dtype), 2**128  # a product that has come this far returns only through zero
    fits_int64 = combine is operator.add and max(x.itemsize, dtype.itemsize) < 8 and x.shape[axis] < 2**31
    whole = np.cumsum(x, axis, np.int64) if fits_int64 else scan(-far, far)
    yield np.asarray(np.clip(whole, limits.min, limits.max), dtype)
    yield np.asarray(np.clip(scan(limits.min, limits.max), limits.min, limits.max), dtype)


def _closest(answers: Iterator[Array], got: Array) -> Array:
    """One way for the whole result. The second is slow."""
    first = next(answers)
    return first if np.array_equal(first, got) else min(first, *answers, key=lambda each: np.count_nonzero(each != got))


def _running(combine: Callable[[int, int], int], x: Array, dim: int, *, got: Outputs) -> Array:
    return _closest(_scans(combine, x, dim, got[0].dtype), got[0])


def _total(combine: Callable[[int, int], int], empty: int, x: Array, dim: int, keepdim: bool, *, got: Outputs) -> Array:
    if not x.shape[dim]:
        return np.full(got[0].shape, empty, got[0].dtype)
    return _closest((np.asarray(each.take(-1, dim)) for each in _scans(combine, x, dim, got[0].dtype)), got[0])


def _mean(x: Array, dim: int, keepdim: bool, *, got: Outputs) -> Array:
    rounded = np.frompyfunc(lambda total: _nearest(Fraction(total) / max(x.shape[dim], 1), got[0].dtype), 1, 1)
    return np.asarray(rounded(np.sum(x.astype(object), dim)), got[0].dtype)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "pow", "neg", "abs")},
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
}
# By the name of the rule that each replaces.
DEFINITIONS = {
    **{op: Rule(partial(_arithmetic, function), elementwise=True) for op, function in _ARITHMETIC.items()},
    "remainder": Rule(partial(_remainder, Quotient.FLOORED), elementwise=True),
    "fmod": Rule(partial(_remainder, Quotient.TRUNCATED), elementwise=True),
    "sum": Rule(partial(_total, operator.add, 0)),
    "prod": Rule(partial(_total, operator.mul, 1)),
    "mean": Rule(_mean),
    "cumsum": Rule(partial(_running, operator.add)),
    "cumprod": Rule(partial(_running, operator.mul)),
}
