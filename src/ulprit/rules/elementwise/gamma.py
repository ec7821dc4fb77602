"""The gamma function's relatives, and the Hurwitz zeta function."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating, stack
from ulprit.numerics.formats import FLOAT32, Array
from ulprit.numerics.functions import MP, Function, library_error
from ulprit.numerics.noise import finite
from ulprit.numerics.sums import total
from ulprit.rules.elementwise.answers import beyond, pointwise, unary
from ulprit.rules.elementwise.special import SPECIAL_ULPS
from ulprit.verdicts import Cause


def _log_gamma(x: Array) -> Array:
    tiny = np.abs(x) < 1e-300  # SciPy overflows there
    return np.where(np.isinf(x), np.inf, np.where(tiny, -np.log(np.abs(x)), special.gammaln(x)))


def _log_gamma_terms(x: Array, y: Array) -> Array:
    """The zeros at 1 and 2, and for negative x the reflection log π − log|sin πx| − lgamma(1 − x)."""
    reflected = np.abs(special.gammaln(1 - np.minimum(x, 0)))
    return np.asarray(1 + 2 * reflected)  # chosen: twice lgamma(1 − x), to cover the reflection's other terms


log_gamma = Function(_log_gamma, 6, lambda x: MP.log(abs(MP.gamma(x))), terms=_log_gamma_terms)  # CUDA's figure
unary(log_gamma, "lgamma")


@pointwise("mvlgamma")
def multivariate_log_gamma(x: Ball, p: int) -> Ball:
    parts = [log_gamma(floating(x) - j / 2 if j else x) for j in range(p)]
    result = total(stack(parts), 0) + p * (p - 1) * math.log(math.pi) / 4
    return result.unbounded(x.value <= (p - 1) / 2)  # documented as undefined


def _digamma(x: Array) -> Array:
    """The reflection takes the distance to the nearest pole, which is exact."""
    reflected = special.psi(1 - x) - np.pi / np.tan(np.pi * (x - np.rint(x)))
    return np.asarray(np.where((x < 0) & (x != np.rint(x)), reflected, special.psi(x)))


def _digamma_terms(x: Array, y: Array) -> Array:
    """The recurrence subtracts from ψ(10) or so. For negative x, the reflection takes tan of a rounded π·frac(x)."""
    slope = (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2
    reflection = np.where(x < 0, np.minimum(-x, 1) * slope / SPECIAL_ULPS, 0.0)
    return np.asarray(np.log(np.abs(x) + 10) / 2 + reflection)  # chosen: half of ψ's size there, so 8 ULP of it


digamma = Function(_digamma, SPECIAL_ULPS, MP.digamma, terms=_digamma_terms)
unary(digamma, "digamma")


def _series_parts(s: Array, q: Array) -> tuple[Array, Array]:
    """Σ|q + k|⁻ˢ over the positive and over the negative q + k, without walking from q up to zero."""
    beyond = (q < 0) & (q != np.rint(q)) & (s == np.rint(s)) & (s > 1)
    positive = _hurwitz(s, np.where(beyond, q - np.floor(q), q))
    negative = _hurwitz(s, np.where(beyond, np.ceil(q) - q, 1.0)) - _hurwitz(s, np.where(beyond, 1 - q, 1.0))
    return positive, np.where(beyond, negative, 0.0)


def _hurwitz(s: Array, q: Array) -> Array:
    """Where the second term is below the first one's last bit, SciPy may return NaN, and the first is the sum."""
    # chosen: e⁻⁵⁰ is far below float64's u.
    first_term_only = (q > 0) & (s > 1) & (s * np.log1p(1 / q) > 50 + np.log1p(q))
    return np.where(first_term_only, np.power(q, -s), special.zeta(s, q))


def _zeta(s: Array, q: Array) -> Array:
    positive, negative = _series_parts(s, q)
    return np.asarray(positive + np.where(s % 2 == 1, -negative, negative))


def _zeta_terms(s: Array, q: Array, y: Array) -> Array:
    """Each q + k is rounded before it is raised to the power s, and for negative q the terms have both signs."""
    positive, negative = _series_parts(s, q)
    size = np.abs(positive) + negative
    return np.asarray(size * s / SPECIAL_ULPS + (size - np.abs(y)))


_hurwitz_zeta = Function(_zeta, SPECIAL_ULPS, terms=_zeta_terms)


@pointwise("special_zeta")
def zeta(s: Ball, q: Ball) -> Ball:
    """The documentation defines it for finite arguments. For large q the sum is about q times its first term."""
    result = _hurwitz_zeta(s, q)
    if shortcut("the terms of the series underflow, although their sum does not"):
        # chosen: about q terms count, and 10 more cover a small q.
        result = result.widened(np.minimum(result.magnitude, (q.magnitude + 10) * arithmetic().underflow))
    return result.unbounded(np.isinf(s.value) | np.isinf(q.value))


@pointwise("polygamma")
def polygamma(first: Array | int, second: Array | int) -> Ball:
    """(−1)ⁿ⁺¹·n!·ζ(n + 1, x). The in-place form takes n last.

    Kernels get n! as exp(lgamma(n + 1)). For n = 1 they reflect negative x with the sine of a rounded πx.
    At a pole of even order n the sign is not defined.
    """
    n, points = (first, second) if isinstance(first, int) else (second, first)
    x = floating(points)
    if n == 0:
        return digamma(x)
    factorial = Ball(np.asarray((-1) ** (n + 1) * special.gamma(n + 1)))
    # exp's 4 ULP (Metal), and lgamma's 6 (CUDA) as an absolute error of the exponent.
    factorial = factorial.widened(factorial.magnitude * arithmetic().ulps(4 + 6 * math.lgamma(n + 1)))
    series = zeta(floating(n + 1), x)
    if n == 1:
        slope = 2 * np.abs(_zeta(np.asarray(3.0), x.value))
        series = series.widened(np.where(x.value < 0, 2 * arithmetic().step * x.magnitude * slope, 0.0))
        if shortcut("its asymptotic series has only as many terms as float32 needs", Cause.APPROXIMATION):
            series = series.widened(FLOAT32.u * series.magnitude)
    pole = (x.value <= 0) & (x.value == np.rint(x.value))
    return (factorial * series).unbounded(pole & (n % 2 == 0))


def _incomplete_terms(a: Array, x: Array, y: Array) -> Array:
    """The smaller of P and Q has the factor exp(a·log x − x − lgamma a), and that exponent cancels.

    Up to x = 1, Cephes sums P's own series even where P is the larger.
    """
    lower = special.gammainc(a, x)
    smaller = np.where((x <= 1) & (y == lower), lower, np.minimum(lower, special.gammaincc(a, x)))
    exponent = np.abs(a * np.log(x)) + x + np.abs(special.gammaln(a))
    return np.where(smaller > 0, smaller * exponent / 2, 0.0)  # chosen: half, which gives the exponent's terms 8 ULP


def _precise_incomplete(a: Any, start: Any, end: Any) -> Any:
    if not all(1e-6 < each < 1e4 for each in (a, start or end)):  # chosen: trades confirmed elements for time
        raise ValueError("mpmath takes too long")
    return MP.gammainc(a, start, end, regularized=True)


def _keeping_nan(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Older releases of SciPy lose a NaN beside a zero or an infinity, as PyTorch does."""
    return lambda a, x: np.where(np.isnan(a) | np.isnan(x), np.nan, function(a, x))


_lower = Function(
    _keeping_nan(special.gammainc), SPECIAL_ULPS, lambda a, x: _precise_incomplete(a, 0, x), terms=_incomplete_terms
)
_upper = Function(
    _keeping_nan(special.gammaincc),
    SPECIAL_ULPS,
    lambda a, x: _precise_incomplete(a, x, MP.inf),
    terms=_incomplete_terms,
)


def _log_gamma_overflows(a: Ball) -> Array | bool:
    return beyond(a.value, lambda top: top / math.log(top))


@pointwise("igamma")
def lower_incomplete_gamma(a: Ball, x: Ball) -> Ball:
    return _lower(a, x).unbounded(_log_gamma_overflows(a))


@pointwise("igammac")
def upper_incomplete_gamma(a: Ball, x: Ball) -> Ball:
    result = _upper(a, x).unbounded(_log_gamma_overflows(a))
    if shortcut("for small a it takes lgamma of a rounded 1 + a"):
        return result.widened(np.where(a.value < 1, library_error(1), 0.0))
    return result


def _series_of_beta(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Beyond its mode, the continued fraction gives the complement."""
    return np.where(x < (a + 1) / (a + b + 2), y, 1 - y)


_beta = Function(special.betainc, SPECIAL_ULPS, terms=_series_of_beta)


@pointwise("betainc")
def incomplete_beta(a: Ball, b: Ball, x: Ball) -> Ball:
    """Its continued fraction has the factor xᵃ(1 − x)ᵇ/B(a, b).

    Where that is the exp of a sum of five logarithms, an error of 2 ULP (chosen) in each is a relative error of the
    fraction. It does not hold for a and b so large that the fraction is cut off before it converges.
    """
    result, (p, q, at) = _beta(a, b, x), (floating(each).value for each in (a, b, x))
    if shortcut("it takes exp of logarithms that cancel"):
        logarithms = p * np.log(at), q * np.log1p(-at), *map(special.gammaln, (p, q, p + q))
        size = sum(map(np.abs, logarithms)) * _series_of_beta(p, q, at, result.value)
        return result.widened(finite(library_error(2) * size))
    return result
