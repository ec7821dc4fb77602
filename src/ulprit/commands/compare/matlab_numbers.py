"""Where MATLAB and Octave define an op on floating-point numbers otherwise than C and NumPy do."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import numpy as np
from scipy import special

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, ball, floating, where
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.sums import Axes, axes_of
from ulprit.rules import RULES
from ulprit.rules.elementwise.answers import exactly, nearest
from ulprit.rules.rule import Outputs, Rule

# The real numbers that each function keeps real.
DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10"), (0, np.inf)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1, 1)),
    "log1p": (-1, np.inf),
    "acosh": (1, np.inf),
}
# Releases of MATLAB, Octave and C differ on the side of these functions' branch cuts.
_EITHER_SIDE = frozenset({"asin", "acos", "atanh", "atan", "asinh"})


def goes_complex(op: str, inputs: list[Array]) -> bool:
    """Whether real inputs have a result that is not real."""
    x = inputs[0]
    if op == "pow":
        return bool(np.any((x < 0) & np.isfinite(inputs[1]) & (inputs[1] != np.rint(inputs[1]))))
    return op in DOMAINS and bool(np.any((x < DOMAINS[op][0]) | (x > DOMAINS[op][1])))


def half_away(x: Array) -> Array:
    """To the nearest whole number, with ties away from zero."""
    whole = np.trunc(x)
    return np.asarray(whole + np.copysign(np.abs(x - whole) >= 0.5, x))


def _with_parts(real: Array, imag: Array) -> Array:
    """1j·∞ would put NaN into the real part."""
    result = np.array(real, np.complex128)
    result.imag = imag
    return result


def _on_a_cut(op: str, x: Array, *, got: Outputs) -> Ball:
    """A zero part's sign picks the side of a cut in C. MATLAB ignores that sign."""
    sides = [x]
    if np.iscomplexobj(x):
        signs = (0.0, -0.0) if op in _EITHER_SIDE else (0.0,)
        sides += [_with_parts(*(np.where(each == 0, zero, each) for each in (x.real, x.imag))) for zero in signs]
    return nearest(got[0], (RULES[op].define(ball(each)) for each in sides))


def _whole(function: Callable[[Array], Array], x: Array) -> Ball | Array:
    """Each part of a complex number by itself."""
    x = widen(x)
    return exactly(Ball(_with_parts(function(x.real), function(x.imag)) if np.iscomplexobj(x) else function(x)))


class Quotient(Enum):
    FLOORED = auto()
    TRUNCATED = auto()


def _remainder(kind: Quotient, x: Array, y: Array, *, got: Outputs) -> Ball:
    """x − y·whole(x/y), exactly or step by step. It is 0 where y is not whole and x/y is, but for one rounding.

    mod(x, 0) is x.
    """
    is_floored = kind is Quotient.FLOORED
    a, b = (widen(each.astype(got[0].dtype)) for each in (x, y))
    quotient = widen(np.asarray(a / b).astype(got[0].dtype))
    exact = Ball(np.asarray(np.remainder(a, b) if is_floored else np.fmod(a, b)))
    stepwise = Ball(a) - Ball(b) * Ball(np.asarray(np.floor(quotient) if is_floored else np.trunc(quotient)))
    is_nearly_whole = np.abs(quotient - np.rint(quotient)) < 4 * arithmetic().storage.u * np.abs(quotient)
    is_exact = (a == np.rint(a)) & (b == np.rint(b)) & (np.abs(a) + np.abs(b) <= 1 / arithmetic().storage.u)
    answers = [exact, where(is_exact, exact, stepwise), where(is_nearly_whole & (b != np.rint(b)), 0.0, exact)]
    return where((b == 0) & is_floored, Ball(a), nearest(got[0], answers))


def _angle(y: Ball, x: Ball, *, got: Outputs) -> Ball:
    """MATLAB gives 0 at the origin, whatever the signs of its zeros, and Octave follows C."""
    result = RULES["atan2"].define(y, x)
    return nearest(got[0], [result, where((x.value == 0) & (y.value == 0), 0.0, result)])


def _digamma(x: Ball) -> Ball:
    """−∞ at every pole."""
    if x.is_complex:
        raise NoJudgement("digamma has a rule only for real numbers")
    return where((x.value <= 0) & (x.value == np.rint(x.value)), -np.inf, RULES["digamma"].define(x))


def _log_gamma(x: Ball, *, got: Outputs) -> Ball:
    """Octave adds iπ where gamma is negative. MATLAB refuses such inputs."""
    result: Ball = RULES["lgamma"].define(x.real)
    if not np.iscomplexobj(got[0]):
        return result
    return result + ball(np.where((x.value.real < 0) & (special.gammasgn(x.value.real) < 0), np.pi * 1j, 0))


def _hypot(x: Ball, y: Ball) -> Ball:
    result: Ball = RULES["hypot"].define(abs(floating(x)), abs(floating(y)))
    return result


def _extreme(sign: int, x: Array, dim: Axes, keepdim: bool, *, got: Outputs) -> Array:
    """NaN is passed over. Complex numbers go by their modulus, and any whose modulus may round to the best will do."""
    [axis], x = axes_of(x.ndim, dim), widen(x)
    pick = np.fmax if sign > 0 else np.fmin
    if not np.iscomplexobj(x):
        return np.asarray(pick.reduce(x, axis))
    sizes = np.where(np.isnan(x), np.nan, np.abs(x))
    best = pick.reduce(sizes, axis, keepdims=True)
    is_best = (sizes == best) | (np.abs(sizes - best) <= arithmetic().ulps(4) * best)
    rank = is_best.astype(int) + (is_best & (x == np.expand_dims(got[0], axis)))
    return np.take_along_axis(x, np.argmax(rank, axis, keepdims=True), axis).squeeze(axis)


_ELEMENTWISE: dict[str, Callable[..., Ball | Array]] = {
    **{op: partial(_on_a_cut, op) for op in {*DOMAINS, *_EITHER_SIDE}},
    **{op: partial(_whole, getattr(np, op)) for op in ("floor", "ceil", "trunc")},
    "round": partial(_whole, half_away),
    "remainder": partial(_remainder, Quotient.FLOORED),
    "fmod": partial(_remainder, Quotient.TRUNCATED),
    "atan2": _angle,
    "digamma": _digamma,
    "lgamma": _log_gamma,
    "hypot": _hypot,
}
# By the name of the rule that each replaces.
DEFINITIONS = {
    **{op: Rule(define, elementwise=True) for op, define in _ELEMENTWISE.items()},
    "amax": Rule(partial(_extreme, 1)),
    "amin": Rule(partial(_extreme, -1)),
}
