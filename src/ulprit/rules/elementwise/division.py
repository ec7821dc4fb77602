"""Division, remainders and rounding to whole numbers.

Floored quotients and remainders are defined exactly, so a rounded quotient inside a kernel is a shortcut.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import DIVISION_ULPS, Ball, ball, distance, overflowed, where
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.rules.elementwise.answers import Value, exactly, flushed, nearest, pointwise, readings, stepped, unary
from ulprit.rules.elementwise.arithmetic import divide

ROUNDED_QUOTIENT = "the quotient is rounded before its whole part is taken"
Division = Callable[[Array, Array], Ball]


def _on_every_reading(
    of_floats: Division, of_integers: Callable[[Array, Array], Array], x: Value, y: Value, got: Array
) -> Ball | Array:
    def answer(a: Array, b: Array) -> Ball:
        if is_float(a):
            return of_floats(a, b).unbounded(flushed(a) | flushed(b))
        return Ball(widen(np.asarray(of_integers(a, b)))).unbounded(b == 0)

    return _to_the_bit(nearest(got, (answer(a, b) for a, b in readings(x, y))), got)


def _to_the_bit(result: Ball, got: Array) -> Ball | Array:
    """Elements that need no rounding must match exactly, even beside others that do: one ULP may be a whole 1."""
    current = arithmetic()
    if result.is_integer or result.shape != got.shape:
        return result
    is_exact = (result.radii == 0) & current.storage.holds(result.value) & ~flushed(result.value)
    binding = np.where(is_exact, result.value, widen(got))
    return binding if distance(binding, widen(got)).any() else result


def _rounded_quotient(whole: Callable[[Array], Array], a: Array, b: Array) -> Ball:
    return stepped(whole, ball(a) / ball(b))


def _floored_quotient(a: Array, b: Array) -> Ball:
    """⌊a/b⌋, which kernels compute as (a − fmod(a, b)) / b, rounded to the nearest whole number.

    That is exact while the error of the subtraction and the division stays below one half, in float32
    or wider. An infinite dividend gives NaN in Python and infinity in IEEE arithmetic.
    """
    value = np.asarray(np.floor_divide(widen(a), widen(b)))
    wide = Arithmetic.sound(arithmetic().storage)
    error = (wide.step + wide.ulps(DIVISION_ULPS)) * np.abs(value)
    result = Ball(value).widened(np.where(error < 0.5, 0.0, error + 1)).unbounded(np.isinf(widen(a)))
    if shortcut(ROUNDED_QUOTIENT):
        # The dividend is rounded too, when the remainder is taken off it.
        return result.or_else(stepped(np.floor, (ball(a) + 0.0) / ball(b)))
    return result


def _truncated_quotient(a: Array, b: Array, got: Array) -> Ball:
    """The documented result is the division's, cut toward zero, so one correct rounding before that is lawful."""
    quotient = np.asarray(widen(a) / widen(b))
    roundings = (quotient.astype(dtype) for dtype in (a.dtype, np.float32 if a.itemsize < 4 else a.dtype))
    size = _floored_quotient(np.abs(a), np.abs(b))
    exact = Ball(np.asarray(np.copysign(size.value, quotient)), size.radius)
    answers = [Ball(np.asarray(np.trunc(widen(each)))) for each in roundings]
    return nearest(got, [*answers, where(np.isinf(widen(a)), answers[0], exact)])


def _remainder(exact: Callable[[Array, Array], Array], whole: Callable[[Array], Array]) -> Division:
    def of_floats(a: Array, b: Array) -> Ball:
        result = Ball(np.asarray(exact(widen(a), widen(b))))
        if shortcut("it is computed as a − b·q from a rounded quotient q"):
            quotient = _rounded_quotient(whole, a, b)
            overflows = np.isinf(quotient.value) & np.isfinite(widen(a)) & (b != 0)
            return where(overflows, result, result.or_else(ball(a) - ball(b) * quotient))
        return result

    return of_floats


@pointwise("floor_divide")
def floor_divide(x: Value, y: Value, *, got: list[Array]) -> Ball | Array:
    return _on_every_reading(_floored_quotient, np.floor_divide, x, y, got[0])


@pointwise("div")
def divide_and_round(x: Value, y: Value, *, rounding_mode: str | None = None, got: list[Array]) -> Ball | Array:
    if rounding_mode is None:
        return divide(ball(x), ball(y))
    if rounding_mode == "floor":
        return floor_divide(x, y, got=got)
    return _on_every_reading(
        lambda a, b: _truncated_quotient(a, b, got[0]), lambda a, b: (a - np.fmod(a, b)) // b, x, y, got[0]
    )


@pointwise("remainder")
def remainder(x: Value, y: Value, *, got: list[Array]) -> Ball | Array:
    return _on_every_reading(_remainder(np.remainder, np.floor), np.remainder, x, y, got[0])


@pointwise("fmod")
def fmod(x: Value, y: Value, *, got: list[Array]) -> Ball | Array:
    return _on_every_reading(_remainder(np.fmod, np.trunc), np.fmod, x, y, got[0])


@pointwise("round")
def round_to_even(x: Ball, *, decimals: int = 0) -> Ball | Array:
    """With decimals, the documented algorithm scales, rounds and scales back, and the first step is inexact."""
    if decimals == 0 or (x.is_integer and decimals > 0):
        return exactly(stepped(np.rint, x))
    scale = ball(np.float64(10) ** abs(decimals))
    if decimals < 0:
        return stepped(np.rint, x / scale) * scale
    scaled = x * scale
    beyond_float64 = np.isfinite(x.value) & ~np.isfinite(scaled.value)
    result = where(beyond_float64, x, stepped(np.rint, scaled) / scale)
    return result.unbounded(overflowed([scaled]) | (beyond_float64 & arithmetic().overflows))


@pointwise("frac")
def fractional_part(x: Ball) -> Ball | Array:
    """At infinity the documented formula gives NaN, and C's modf gives 0."""
    return exactly(Ball(np.asarray(x.value - np.trunc(x.value)), x.radius).unbounded(np.isinf(x.value)))


unary(lambda x: exactly(stepped(np.floor, x)), "floor")
unary(lambda x: exactly(stepped(np.ceil, x)), "ceil")
unary(lambda x: exactly(stepped(np.trunc, x)), "trunc")
