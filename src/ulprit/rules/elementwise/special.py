"""Error, Bessel and Airy functions.

Vendors document few of these, and most use the Cephes approximations. Where no figure is documented
they get OpenCL's 16 ULP for erf and tgamma, the loosest that it specifies for any function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import MP, Function
from ulprit.rules.elementwise.answers import unary

SPECIAL_ULPS = 16  # chosen: OpenCL's figure for erf, lent to functions that have none


def _rounded_square(tail: int) -> Callable[[Array, Array], Array]:
    """One tail holds exp(±x²) of a rounded square, which costs up to 2x² ULP."""
    return lambda x, y: np.where(tail * x > 0, 2 * x * x * np.abs(y) / SPECIAL_ULPS, 0.0)


def _inverse_normal(p: Any) -> Any:
    """Newton's method on the logarithm, because 2p − 1 loses the far left tail at any fixed precision."""
    if not 0 < p < 1:
        raise ValueError("outside the domain")
    x = MP.mpf(float(special.ndtri(float(p))))
    for _ in range(2):
        x -= MP.log(MP.ncdf(x) / p) * MP.ncdf(x) / MP.npdf(x)
    return x


def _log_normal_cdf(x: Any) -> Any:
    return MP.log1p(-MP.ncdf(-x)) if x > 0 else MP.log(MP.ncdf(x))


unary(Function(special.erfinv, 5, MP.erfinv, (-1.0, 1.0)), "erfinv")  # CUDA's figure for float64
unary(Function(special.ndtri, SPECIAL_ULPS, _inverse_normal, (0.0, 1.0)), "special_ndtri")
unary(Function(special.log_ndtr, SPECIAL_ULPS, _log_normal_cdf, terms=_rounded_square(1)), "special_log_ndtr")
unary(
    Function(special.erfcx, SPECIAL_ULPS, lambda x: MP.erfc(x) * MP.exp(x * x), terms=_rounded_square(-1)),
    "special_erfcx",
)


def _with_limit(function: Callable[[Ball], Ball]) -> Callable[[Ball], Ball]:
    """At an infinite argument, the asymptotic formulas give NaN where the function has a limit."""
    return lambda x: function(x).unbounded(np.isinf(x.value))


def _unscaled(scaled: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """SciPy's own i0 and i1 overflow before their values do."""
    return lambda x: scaled(x) * np.exp(np.abs(x) / 2) * np.exp(np.abs(x) / 2)


def _series(result: Ball) -> Ball:
    current = arithmetic()
    if current.is_narrow and shortcut("its series is summed in 16 bits"):
        return result.widened(2 * SPECIAL_ULPS * current.steps.u * result.magnitude)  # chosen: the same ULP, of 16 bits
    return result


def _modified(order: int) -> None:
    first, second = getattr(special, f"i{order}e"), getattr(special, f"k{order}e")
    growing = Function(_unscaled(first), SPECIAL_ULPS, lambda x: MP.besseli(order, x))
    unary(_with_limit(lambda x: _series(growing(x))), ("i0", "special_i1")[order], f"special_modified_bessel_i{order}")
    level = Function(first, SPECIAL_ULPS, lambda x: MP.besseli(order, x) * MP.exp(-abs(x)))
    unary(lambda x: _series(level(x)), f"special_i{order}e")
    decaying = Function(lambda x: second(x) * np.exp(-np.abs(x)), SPECIAL_ULPS, lambda x: MP.besselk(order, x))
    unary(decaying, f"special_modified_bessel_k{order}")
    scaled = Function(second, SPECIAL_ULPS, lambda x: MP.besselk(order, x) * MP.exp(x))
    unary(scaled, f"special_scaled_modified_bessel_k{order}")


def _wave(x: Array, y: Array) -> Array:
    """Beyond 1/2 a Bessel function is a wave of amplitude √(2/πx), and its error follows that, not the value.

    The phase x − π/4 is rounded at the size of x, which adds up to |x| ULP of the amplitude.
    """
    size = np.abs(x)
    return np.where(size > 0.5, np.sqrt(2 / np.pi / size) * (1 + size / SPECIAL_ULPS), 0.0)  # chosen: from 1/2


def _oscillating(order: int) -> None:
    first = Function(getattr(special, f"j{order}"), SPECIAL_ULPS, lambda x: MP.besselj(order, x), terms=_wave)
    second = Function(getattr(special, f"y{order}"), SPECIAL_ULPS, lambda x: MP.bessely(order, x), terms=_wave)
    unary(_with_limit(first), f"special_bessel_j{order}")
    unary(_with_limit(second), f"special_bessel_y{order}")


for _order in (0, 1):
    _modified(_order)
    _oscillating(_order)


def _spherical_j0(x: Array) -> Array:
    return np.where(x == 0, 1.0, np.where(np.isinf(x), 0.0, np.sin(x) / x))


unary(Function(_spherical_j0, SPECIAL_ULPS, MP.sinc), "special_spherical_bessel_j0")


def _airy(x: Array) -> Array:
    """SciPy gives NaN far out, where the leading asymptotic term is as good as the rounded phase allows."""
    size = np.abs(x)
    far_left = np.sin(2 / 3 * np.minimum(size, 1e100) ** 1.5 + np.pi / 4) / np.sqrt(np.pi * np.sqrt(size))
    # chosen: SciPy still answers at −1e5, and at 200 Ai is zero in float64.
    return np.where(x < -1e5, far_left, np.where(x > 200, 0.0, special.airy(np.clip(x, -1e5, 200))[0]))


def _airy_terms(x: Array, y: Array) -> Array:
    """Ai is exp(−ζ) or a wave of phase ζ = 2|x|^1.5 / 3, and ζ is rounded a few times.

    Up to 2.1, Cephes takes the difference of two series, each about as large as Bi.
    """
    size = np.abs(x)
    amplitude = np.where(x < 0, 1 / np.sqrt(np.pi * np.sqrt(np.maximum(size, 1))), np.abs(y))
    # chosen: a quarter of Bi, which gives the series 4 ULP.
    series = np.where(size < 2.1, special.airy(np.minimum(size, 2.1))[2] / 4, 0.0)
    return np.asarray(amplitude * (1 + 3 * size**1.5 / SPECIAL_ULPS) + series)  # chosen: 3 covers the roundings of ζ


unary(_with_limit(Function(_airy, SPECIAL_ULPS, MP.airyai, terms=_airy_terms)), "special_airy_ai")
