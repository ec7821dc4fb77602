"""Library functions on balls, with the accuracy that vendors document."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np
from scipy import special

from ulprit.core.arithmetic import arithmetic, shortcut
from ulprit.core.ball import Ball, Operand, Radius, distance, floating, overflowed, rounded
from ulprit.core.formats import FLOAT64, Array
from ulprit.verdicts import Cause

# A context of our own, because the checked program may use mpmath's global one.
MP: Any = mpmath.mp.clone()
MP.prec = 160

# Complex functions are put together from a few real ones, whose errors add up.
COMPLEX_PARTS = 3


@dataclass(frozen=True)
class Function:
    """A function of one argument.

    The radius is ulps·2u·|f(x)| plus the change of f over the argument's ball, taken at the ball's
    ends. That holds where f is monotonic over the ball, or varies little inside it.
    """

    evaluate: Callable[[Array], Array]
    ulps: float
    precise: Callable[[Any], Any] | None = None  # the same with mpmath, for confirming suspects
    domain: tuple[float, float] = (-np.inf, np.inf)  # a computed argument is taken to stay inside
    fast: Callable[[Array, Array], Radius] | None = None  # (x, f(x)) -> absolute error of fast-math versions

    def __call__(self, argument: Operand) -> Ball:
        x, current = floating(argument), arithmetic()
        value = np.asarray(self.evaluate(x.value))
        carried = 0.0 if x.is_exact else self._change(x, value)
        if current.precise and self.precise is not None:
            value = precisely(self.precise, value, x.value)
        error = current.ulps(self.ulps) * (COMPLEX_PARTS if x.is_complex else 1)
        result = rounded(value, carried, [], error).unbounded(np.isinf(carried) | overflowed([x]))
        if self.fast is not None and not x.is_complex and current.storage != FLOAT64 and _fast_math():
            result = result.widened(self.fast(x.value, value))
        return result

    def _change(self, x: Ball, value: Array) -> Array:
        if x.is_complex:
            ends = [x.value + x.radius * direction for direction in (1, -1, 1j, -1j)]
        else:
            inside = (x.value >= self.domain[0]) & (x.value <= self.domain[1])
            ends = [x.value - x.radius, x.value + x.radius]
            if self.domain != (-np.inf, np.inf):
                ends = [np.where(inside, np.clip(end, *self.domain), end) for end in ends]
        change = np.max([distance(np.asarray(self.evaluate(end)), value) for end in ends], axis=0)
        return np.where(np.isinf(x.radius), np.inf, change)


def _fast_math() -> bool:
    return shortcut("elementary functions are fast-math approximations", Cause.APPROXIMATION)


def precisely(function: Callable[..., Any], value: Array, *arguments: Array) -> Array:
    """`value`, recomputed with mpmath wherever the arguments are finite and mpmath has an answer."""
    result = np.array(value)
    arguments = tuple(np.broadcast_to(argument, result.shape) for argument in arguments)
    for index in np.ndindex(result.shape):
        point = [argument[index].item() for argument in arguments]
        if not np.isfinite(point).all():
            continue
        try:
            answer = complex(function(*map(MP.convert, point)))
        except (ValueError, ArithmeticError, MP.NoConvergence):
            continue  # a pole, or no convergence
        if np.iscomplexobj(result) or answer.imag == 0:
            result[index] = answer if np.iscomplexobj(result) else answer.real
    return result


def _fast_exp(x: Array, y: Array) -> Array:
    return np.asarray((3 + 2 * np.abs(x)) * 2.0**-23 * np.abs(y))


# Each figure is the largest that CUDA, OpenCL (specified), Metal (specified), HIP or SLEEF documents for
# float32 and float64. The fast-math figures are the largest of CUDA's intrinsics, Metal and WGSL.
_POSITIVE = (0.0, np.inf)
sqrt = Function(np.sqrt, 3, MP.sqrt, _POSITIVE)
rsqrt = Function(lambda x: 1 / np.sqrt(x), 2, lambda x: 1 / MP.sqrt(x), _POSITIVE)
exp = Function(np.exp, 4, MP.exp, fast=_fast_exp)
exp2 = Function(np.exp2, 4, lambda x: MP.power(2, x), fast=_fast_exp)
expm1 = Function(np.expm1, 3, MP.expm1)
log = Function(np.log, 4, MP.log, _POSITIVE, fast=lambda x, y: 2.0**-21)
log2 = Function(np.log2, 4, lambda x: MP.log(x, 2), _POSITIVE, fast=lambda x, y: 2.0**-21)
log1p = Function(special.log1p, 2, MP.log1p, (-1.0, np.inf))
sin = Function(np.sin, 4, MP.sin, fast=lambda x, y: 2.0**-11)
cos = Function(np.cos, 4, MP.cos, fast=lambda x, y: 2.0**-11)
tanh = Function(np.tanh, 5, MP.tanh, fast=lambda x, y: np.maximum(2.0**-11 * np.abs(y), 1e-5))
erf = Function(special.erf, 16, MP.erf)
