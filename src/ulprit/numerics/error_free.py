"""What float64 itself loses in a step, found without rounding. Only the verdict `exact` needs to know."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ulprit.numerics.formats import FLOAT64, Array

MOST_SLICES = 8  # of each factor; they cover 53 bits and a range of about 2¹⁰⁰
SAFE_EXPONENT = 490  # within 2 to the ± this, no product of two slices and no sum of them overflows or underflows
_SPLITTER = 2.0**27 + 1  # Veltkamp's, which halves 53 bits


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what it lacks (Knuth). Holds for each part of complex numbers too, short of overflow."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product, and what it lacks (Dekker), for real factors near one."""
    a_high, b_high = (each * _SPLITTER - (each * _SPLITTER - each) for each in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _scaled(lost: Array, exponent: Array, fraction: Array) -> Array:
    """|lost|·2ᵉ, for a step that was taken on fractions. Near underflow that step is not the one that float64 takes."""
    is_tiny = (exponent < -900) & (fraction != 0)
    return np.asarray(np.ldexp(np.abs(lost), exponent) + FLOAT64.smallest * is_tiny)


def lost_in_a_sum(a: Array, b: Array) -> Array:
    return np.asarray(np.abs(two_sum(a, b)[1]))


def lost_in_a_product(a: Array, b: Array) -> Array:
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    product, lost = _two_product(a, b)
    return _scaled(lost, a_exponent + b_exponent, product)


def lost_in_a_quotient(a: Array, b: Array) -> Array:
    """|a − q·b| / |b|, whose numerator float64 holds."""
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    product, lost = _two_product(a / b, b)
    return _scaled((a - product - lost) / b, a_exponent - b_exponent, a)


def lost_in_a_root(x: Array) -> Array:
    """|x − r²| / 2r, to first order."""
    half = np.frexp(x)[1] // 2
    x = np.ldexp(x, -2 * half)
    root = np.sqrt(x)
    square, lost = _two_product(root, root)
    return _scaled((x - square - lost) / (2 * root), half, x)


def _slices(x: Array, bits: int) -> tuple[list[Array], Array]:
    """Arrays that add up to `x`, each of integers up to 2^bits times one power of two, and what is left over."""
    slices: list[Array] = []
    while len(slices) < MOST_SLICES and (top := float(np.max(np.abs(x), initial=0.0))):
        exponent = math.frexp(top)[1] - bits
        if exponent < -SAFE_EXPONENT:
            break
        slices.append(np.asarray(np.rint(x * 2.0**-exponent) * 2.0**exponent))
        x = np.asarray(x - slices[-1])
    return slices, x


def sum_of_products(function: Callable[..., Array], factors: Sequence[Array], terms: int) -> tuple[Array, Array]:
    """A map whose outputs are sums of up to `terms` elements, or products from two factors, and its remaining error.

    Each factor is cut into slices so short that the map is exact on them in any order (Ozaki). The results are added
    in twice the precision, and what that loses is kept count of. The error is unbounded beyond 2⁴⁹⁰.
    """
    plain = np.asarray(function(*factors))
    factors = [np.where(np.isfinite(each), each, 0) for each in factors]
    if any(np.max(np.abs(each), initial=0.0) > 2.0**SAFE_EXPONENT for each in factors):
        return plain, np.full(plain.shape, np.inf)
    spare = 4 if np.iscomplexobj(plain) else 1  # a complex product may be taken from sums of its parts
    cut = [_slices(each, (FLOAT64.bits - spare - terms.bit_length()) // len(factors)) for each in factors]
    high, low, slack = np.zeros_like(plain), np.zeros_like(plain), np.zeros(plain.shape)
    for chosen in itertools.product(*(slices for slices, _ in cut)):
        high, carry = two_sum(high, function(*chosen))
        low, lost = two_sum(low, carry)
        slack = slack + np.abs(lost)
    for at, (_, rest) in enumerate(cut):
        if rest.any():
            sizes = [2 * np.abs(rest if other == at else each) for other, each in enumerate(factors)]
            slack = slack + function(*sizes) + terms * FLOAT64.smallest
    high, low = two_sum(high, low)
    error = np.where(slack > 0, np.nextafter(np.abs(low) + slack, np.inf), np.abs(low))
    is_finite = np.isfinite(plain)
    return np.where(is_finite, high, plain), np.where(is_finite, error, 0.0)
