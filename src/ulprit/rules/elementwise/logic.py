"""Comparisons, logical and bitwise ops, and ops that choose between their operands."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, maximum, minimum, where
from ulprit.numerics.formats import Array, format_of, is_float, widen
from ulprit.rules.elementwise.answers import (
    Value,
    common_type,
    exactly,
    flushed,
    nearest,
    pointwise,
    promoted,
    readings,
)

Binary = Callable[[Array, Array], Array]


def _comparison(relation: Binary) -> Callable[..., Ball]:
    def define(x: Value, y: Value, *, got: list[Array]) -> Ball:
        result = nearest(got[0], (Ball(np.asarray(relation(a, b))) for a, b in readings(x, y)))
        if arithmetic().flushes:
            zeroed = [np.where(flushed(each), np.zeros_like(each), each) for each in promoted(x, y)]
            return nearest(got[0], [result, Ball(np.asarray(relation(*zeroed)))])
        return result

    return define


def _logical(connective: Callable[..., Array]) -> Callable[..., Ball]:
    def define(x: Value, y: Value | None = None) -> Ball:
        operands = [x] if y is None else [x, y]
        value = widen(np.asarray(connective(*(np.asarray(each) != 0 for each in operands))))
        return Ball(value).unbounded(flushed(x) | flushed(operands[-1]))

    return define


def _on_integers(function: Binary) -> Callable[..., Array]:
    def define(x: Value, y: Value) -> Array:
        return np.asarray(function(*promoted(x, y)))

    return define


def _shift(function: Binary) -> Callable[..., Ball]:
    def define(x: Value, count: Value) -> Ball:
        """C leaves shifts by a negative count, or by the width of the type or more, undefined."""
        a, b = promoted(x, count)
        counts = widen(np.asarray(count))
        return Ball(widen(np.asarray(function(a, b)))).unbounded((counts < 0) | (counts >= 8 * a.itemsize))

    return define


def _predicate(test: Callable[[Array], Array]) -> Callable[..., Array]:
    def define(x: Array) -> Array:
        return np.asarray(test(x if x.dtype.kind in "biu" else widen(x)))

    return define


def _chosen(result: Array) -> Ball | Array:
    """Elements of the operands, unchanged but for the conversion to their common type."""
    return Ball(widen(np.asarray(result))) if flushed(result).any() else np.asarray(result)


def _choice(choose: Binary) -> Callable[..., Ball | Array]:
    def define(x: Value, y: Value) -> Ball | Array:
        if format_of(common_type(x, y)) is None:
            return np.asarray(choose(*promoted(x, y)))
        return exactly(Ball(np.asarray(choose(np.asarray(x, np.float64), np.asarray(y, np.float64)))))

    return define


for _op, _relation in {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    pointwise(_op)(_comparison(_relation))

pointwise("logical_and")(_logical(np.logical_and))
pointwise("logical_or")(_logical(np.logical_or))
pointwise("logical_xor")(_logical(np.logical_xor))
pointwise("logical_not")(_logical(np.logical_not))
pointwise("bitwise_and")(_on_integers(np.bitwise_and))
pointwise("bitwise_or")(_on_integers(np.bitwise_or))
pointwise("bitwise_xor")(_on_integers(np.bitwise_xor))
pointwise("bitwise_not")(_predicate(np.invert))
pointwise("bitwise_left_shift", "__lshift__")(_shift(np.left_shift))
pointwise("bitwise_right_shift", "__rshift__")(_shift(np.right_shift))
pointwise("isnan")(_predicate(np.isnan))
pointwise("isinf")(_predicate(np.isinf))
pointwise("isposinf")(_predicate(np.isposinf))
pointwise("isneginf")(_predicate(np.isneginf))
pointwise("signbit")(_predicate(np.signbit))
pointwise("maximum", "clamp_min")(_choice(np.maximum))
pointwise("minimum", "clamp_max")(_choice(np.minimum))
pointwise("fmax")(_choice(np.fmax))
pointwise("fmin")(_choice(np.fmin))


def _divisors(function: Binary) -> Callable[..., Ball]:
    def define(x: Value, y: Value) -> Ball:
        """Results are not negative, so one that does not fit the type has no right value."""
        a, b = promoted(x, y)
        true = np.asarray(function(a.astype(object), b.astype(object)), object)
        fits = np.asarray(true <= np.iinfo(a.dtype).max, bool)
        return Ball(widen(np.where(fits, true, 0).astype(a.dtype))).unbounded(~fits)

    return define


pointwise("gcd")(_divisors(np.frompyfunc(math.gcd, 2, 1)))
pointwise("lcm")(_divisors(np.frompyfunc(math.lcm, 2, 1)))


@pointwise("where.self")
def choose(condition: Array, x: Value, y: Value) -> Ball | Array:
    return _chosen(np.where(condition, *promoted(x, y)))


@pointwise("clamp")
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Ball | Array:
    """Where the bounds cross, the upper one wins. NaN in any operand gives NaN."""
    result = ball(x)
    if low is not None:
        result = maximum(result, low)
    if high is not None:
        result = minimum(result, high)
    return exactly(result)


@pointwise("hardtanh")
def hardtanh(x: Array, low: float, high: float) -> Ball | Array:
    """Unlike clamp it keeps an integer type, and converts the bounds to that."""
    return clamp(x, low, high) if is_float(x) else clamp(x, int(low), int(high))


@pointwise("heaviside")
def heaviside(x: Ball, at_zero: Ball) -> Ball | Array:
    """The definition does not cover NaN."""
    return exactly(where(x.equals(0), at_zero, where(x > 0, 1, 0)).unbounded(np.isnan(x.value)))


@pointwise("nan_to_num")
def nan_to_num(x: Array, nan: float | None, posinf: float | None, neginf: float | None) -> Ball | Array:
    own = format_of(x.dtype)
    if own is None:
        return x
    high, low = own.largest if posinf is None else posinf, -own.largest if neginf is None else neginf
    return exactly(Ball(np.asarray(np.nan_to_num(widen(x), nan=nan or 0.0, posinf=high, neginf=low))))
