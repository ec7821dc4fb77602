"""Library functions on balls, with the accuracy that vendors document."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import mpmath
import numpy as np
from scipy import special

from ulprit.numerics.arithmetic import Arithmetic, arithmetic, shortcut
from ulprit.numerics.ball import Ball, Operand, Radius, distance, floating, measured, overflowed, rounded
from ulprit.numerics.error_free import lost_in_a_root
from ulprit.numerics.formats import FLOAT64, Array
from ulprit.verdicts import Cause

# A context of our own, because the checked program may use mpmath's global one.
MP: Any = mpmath.mp.clone()
MP.prec = 160  # bits: three times float64's

# Chosen. Complex functions are put together from a few real ones, whose errors add up.
COMPLEX_PARTS = 3


@dataclass(frozen=True)
class Function:
    """A library function of one or more arguments.

    The radius is ulps·2u·(|f(x)| + terms) plus the change of f over each argument's ball, taken at the
    ball's ends. That holds where f is monotonic over the ball, or varies little inside it.

    `terms` is for functions whose usual formula cancels: it gives the size of what is added up inside
    the library, which works in float32 or wider. Complex results are judged by their modulus, and not
    at all for infinite arguments, on which libraries disagree.

    Where subnormals are flushed, so are those inside the library, which may work on x/2, as a logarithm's series
    does. That adds twice the smallest normal number of the library's format.
    """

    evaluate: Callable[..., Array]
    ulps: float
    precise: Callable[..., Any] | None = None  # the same with mpmath, for confirming suspects
    domain: tuple[float, float] = (-np.inf, np.inf)  # a computed first argument is taken to stay inside
    fast: Callable[..., Radius] | None = None  # (*x, f(x)) -> absolute error of fast-math versions
    terms: Callable[..., Radius] | None = None  # (*x, f(x)) -> size
    swing: float = 0.0  # of a periodic function: how much it may change over a ball with a radius above 1
    lost: Callable[..., Array] | None = None  # (*x) -> the error of `evaluate` itself, for real arguments

    def __call__(self, *arguments: Operand) -> Ball:
        xs, current = [floating(argument) for argument in arguments], arithmetic()
        points = [x.value for x in xs]
        value = np.asarray(self.evaluate(*points))
        carried = sum((self._change(xs, at, value) for at, x in enumerate(xs) if not x.is_exact), 0.0)
        is_complex = any(x.is_complex for x in xs)
        if current.is_reference and not is_complex and all(x.is_exact for x in xs):
            if self.lost is not None:
                return measured(value, 0.0, xs, self.lost)
            if current.precise and self.precise is not None:
                value, lost = _with_its_error(self.precise, value, *points)
                return measured(value, 0.0, xs, lambda *_: lost)
        if current.precise and self.precise is not None:
            value = precisely(self.precise, value, *points)
        parts = COMPLEX_PARTS if is_complex else 1
        result = rounded(value, carried, xs if current.is_reference else [], parts * current.ulps(self.ulps))
        terms = self.terms(*points, value) if self.terms else 0.0
        if np.any(terms):
            result = result.widened(parts * library_error(self.ulps) * terms)
        if current.flushes:
            result = result.widened(2 * Arithmetic.sound(current.steps).steps.smallest_normal)
        if is_complex:
            result = unbounded_at_complex_infinity(result, *xs)
        elif self.fast is not None and current.storage != FLOAT64 and _fast_math():
            result = result.widened(self.fast(*points, value))
        return result.unbounded(np.isinf(carried) | overflowed(xs))

    def _change(self, xs: list[Ball], at: int, value: Array) -> Array:
        x, points = xs[at], [each.value for each in xs]
        if x.is_complex:
            ends = [x.value + x.reach * direction for direction in (1, -1, 1j, -1j)]
        else:
            ends = [x.value + x.reach, *([] if arithmetic().is_fast_path else [x.value - x.reach])]
            if at == 0 and self.domain != (-np.inf, np.inf):
                inside = (x.value >= self.domain[0]) & (x.value <= self.domain[1])
                ends = [np.where(inside, np.clip(end, *self.domain), end) for end in ends]
        moved = (np.asarray(self.evaluate(*points[:at], end, *points[at + 1 :])) for end in ends)
        change = reduce(np.maximum, (distance(each, value) for each in moved))
        if self.swing:
            change = np.where(x.radii > 1, np.maximum(change, self.swing), change)
        if x.is_complex or len(xs) > 1:  # adding nothing can change a zero's sign, and so the side of a branch cut
            change = np.where(x.radii == 0, 0.0, change)
        return np.where(np.isinf(x.radius), np.inf, change)


def library_error(ulps: float) -> float:
    """The relative error of a step inside a library function, which is never computed in 16 bits."""
    return Arithmetic.sound(arithmetic().steps).ulps(ulps)


def unbounded_at_complex_infinity(result: Ball, *operands: Ball) -> Ball:
    """C99 defines complex results for infinite operands, but few vector or GPU libraries follow it."""
    if not any(operand.is_complex for operand in operands):
        return result
    return result.unbounded(reduce(np.logical_or, (np.isinf(operand.value) for operand in operands)))


def _fast_math() -> bool:
    return shortcut("elementary functions are fast-math approximations", Cause.APPROXIMATION)


def precisely(function: Callable[..., Any], value: Array, *arguments: Array) -> Array:
    """`value`, recomputed with mpmath wherever the arguments are finite and mpmath has an answer."""
    result = np.array(value)
    arguments = tuple(np.broadcast_to(argument, result.shape) for argument in arguments)
    for index in np.ndindex(result.shape):
        point = [argument[index].item() for argument in arguments]
        on_an_axis = any(isinstance(each, complex) and 0 in (each.real, each.imag) for each in point)
        if not np.isfinite(point).all() or on_an_axis:  # mpmath has no signed zero to choose a branch by
            continue
        try:
            answer = complex(function(*map(MP.convert, point)))
        except (ValueError, ArithmeticError, MP.NoConvergence):
            continue  # a pole, or no convergence
        if np.iscomplexobj(result) or answer.imag == 0:
            result[index] = answer if np.iscomplexobj(result) else answer.real
    return result


def _with_its_error(function: Callable[..., Any], value: Array, *arguments: Array) -> tuple[Array, Array]:
    """A real `value` recomputed with mpmath, and how far it then is from the truth: NaN where mpmath has no answer."""
    result, lost = np.array(value), np.full(value.shape, np.nan)
    arguments = tuple(np.broadcast_to(argument, result.shape) for argument in arguments)
    for index in np.ndindex(result.shape):
        with suppress(ValueError, TypeError, ArithmeticError, MP.NoConvergence):  # a pole, or a complex answer
            true = function(*(MP.convert(argument[index].item()) for argument in arguments))
            if np.isfinite(result[index]) and math.isfinite(nearest := float(true)):
                result[index] = nearest
                lost[index] = max(float(abs(true - nearest)), FLOAT64.smallest * (true != nearest))
    return result, lost


def _fast_exp(x: Array, y: Array) -> Array:
    return np.asarray((3 + 2 * np.abs(x)) * 2.0**-23 * np.abs(y))


def beside_complex_one(x: Array, y: Array) -> float:
    """The terms of a complex logarithm: it is taken of a rounded modulus, so its zero at 1 is blurred."""
    return float(np.iscomplexobj(x))


def _complex_angle(x: Array, y: Array) -> Radius:
    """The terms of a complex power, whose angle is a rounded product."""
    return np.abs(x) * np.abs(y) if np.iscomplexobj(x) else 0.0


# Each figure is the largest that CUDA, OpenCL (specified), Metal (specified), HIP or SLEEF documents for
# float32 and float64. The fast-math figures are the largest of CUDA's intrinsics, Metal and WGSL.
_POSITIVE = (0.0, np.inf)
sqrt = Function(np.sqrt, 3, MP.sqrt, _POSITIVE, lost=lost_in_a_root)
rsqrt = Function(lambda x: 1 / np.sqrt(x), 2, lambda x: 1 / MP.sqrt(x), _POSITIVE)
exp = Function(np.exp, 4, MP.exp, fast=_fast_exp)
exp2 = Function(np.exp2, 4, lambda x: MP.power(2, x), fast=_fast_exp, terms=_complex_angle)
expm1 = Function(np.expm1, 3, MP.expm1)
log = Function(np.log, 4, MP.log, _POSITIVE, fast=lambda x, y: 2.0**-21, terms=beside_complex_one)
log2 = Function(np.log2, 4, lambda x: MP.log(x, 2), _POSITIVE, fast=lambda x, y: 2.0**-21, terms=beside_complex_one)
log10 = Function(np.log10, 4, MP.log10, _POSITIVE, fast=lambda x, y: 2.0**-21, terms=beside_complex_one)
log1p = Function(special.log1p, 2, MP.log1p, (-1.0, np.inf))
sin = Function(np.sin, 4, MP.sin, fast=lambda x, y: 2.0**-11, swing=2)
cos = Function(np.cos, 4, MP.cos, fast=lambda x, y: 2.0**-11, swing=2)
tanh = Function(np.tanh, 5, MP.tanh, fast=lambda x, y: np.maximum(2.0**-11 * np.abs(y), 1e-5))
erf = Function(special.erf, 16, MP.erf)
erfc = Function(special.erfc, 16, MP.erfc)
hypot = Function(np.hypot, 4, MP.hypot)
atan2 = Function(np.arctan2, 6)
