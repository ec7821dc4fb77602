"""Accumulations on balls: sums, scans and bilinear maps. Every summation order is lawful."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import REFERENCE_U, Sums, arithmetic
from ulprit.numerics.ball import (
    COMPLEX_PRODUCT_STEPS,
    OVERFLOWN,
    Ball,
    Operand,
    Radius,
    ball,
    floating,
    may_be_zero,
    overflowed,
    rounded,
)
from ulprit.numerics.drift import in_its_dtype
from ulprit.numerics.error_free import sum_of_products
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, widen

Axes: TypeAlias = "int | Sequence[int] | None"

# Standard deviations in the statistical band, as in AMD's convolution tests (theory gives 1.3 to 2.5).
BAND_WIDTH = 4
# Chosen. The exact witness adds terms of size one, and must notice the loss of any one of them.
WITNESS_SLACK = 0.25
# Chosen. A short sum may be rounded to 16 bits at each step like any other formula, and ops that add into their output
# always are. Beyond this many roundings that is a narrow accumulator.
FEW_TERMS = 16
# Chosen. The band grows with a sum's length and a blocked kernel's error hardly does, so beyond this a part of it will
# do.
LONG_PRODUCT = 1024
# What Ada's and Hopper's float8 units keep of a term, relative to the running sum (MMA-Sim, arXiv 2511.10909).
FLOAT8_ALIGNMENT = 2.0**-13
FLOAT8_BLOCK = 16  # products that Ada adds at once; Hopper's 32 err less (arXiv 2512.07004)


def accumulation_error(
    terms: Array | int,
    value: Array,
    power_sum: Callable[[int], Array],
    in_place: bool = False,
    of_products: bool = False,
    running_sums: Callable[[], Array] | None = None,
) -> Radius:
    """How far a sum of n terms t, added in any order, may be from its true value S.

    `power_sum(p)` gives Σ|t|ᵖ, and u is the accumulator's unit roundoff.

    - typical: 4·√n·u·(√Σt² + |S|). Roundings are taken to be independent with zero mean (Higham and
      Mary). Constant data, stagnation and truncating adders break that, so it is a band and no bound.
    - one-sided: min(2·n·u, √u)·Σ|t|. Every rounding may go the same way, truncation included, as long
      as half of the accumulator's digits survive. This is the most that counts as `rounding`.
    - worst: min(2·n·u, 1)·Σ|t|, Wilkinson's bound to first order. It says nothing once 2·n·u ≥ 1.
    - witness: the terms are small integers, so the sum is exact. The typical band is kept, up to a
      quarter of a term, for kernels that scale each term before they add it.

    With 16-bit intermediates of roundoff v, m ≤ 16 roundings of partial sums add min(m, 2√m)·v·(√Σt² + |S|).
    Terms that are products are rounded too, which counts as one more. A sum of products may lie between two
    subnormal numbers, so there each rounding also errs by half of the smallest, which plain additions never do.
    Where the signs follow the order of a split sum, its partial sums are larger. `running_sums()` gives the largest.
    """
    current = arithmetic()
    current.notes.longest_sum = max(current.notes.longest_sum, int(np.max(terms, initial=0)))
    in_place = in_place or (of_products and current.splits_products)
    u = current.accumulator.u + REFERENCE_U
    if np.iscomplexobj(value):
        u *= COMPLEX_PRODUCT_STEPS
    worst = np.minimum(2 * u * terms, 1.0)
    if current.sums in (Sums.TYPICAL, Sums.WITNESS):
        factor = np.minimum(np.minimum(BAND_WIDTH * u * np.sqrt(terms), worst), max(math.sqrt(u) / 2, 32 * u))
        if current.is_fast_path and current.sums is Sums.WITNESS and of_products:  # a sound one is exact anyway
            return np.asarray(np.minimum(factor * np.abs(value), WITNESS_SLACK))
        error = factor * (np.sqrt(power_sum(2)) + np.abs(value))
        if current.is_fast_path and current.sums is Sums.TYPICAL and not current.is_narrow:
            return np.asarray(error)
    else:
        error = (worst if current.sums is Sums.WORST else np.minimum(worst, math.sqrt(u))) * power_sum(1)
    if current.sums is Sums.WITNESS:
        error = np.minimum(error, WITNESS_SLACK)
    elif current.is_narrow and (in_place or np.min(terms, initial=FEW_TERMS + 1) <= FEW_TERMS):
        roundings = np.where(in_place | (terms <= FEW_TERMS), np.clip(terms - 1 + of_products, 0, FEW_TERMS), 0)
        partial_sums = np.minimum(np.sqrt(power_sum(2)) + np.abs(value), power_sum(1))
        if current.splits_products and running_sums is not None:
            partial_sums = np.maximum(partial_sums, running_sums())
        error = error + np.minimum(roundings, 2 * np.sqrt(roundings)) * current.steps.u * partial_sums
        if of_products:
            error = error + roundings * np.minimum(current.steps.smallest / 2, partial_sums)
    if current.cuts_terms and of_products and current.sums is not Sums.WITNESS:
        error = error + _cut_terms(terms, np.abs(value), power_sum)
    if current.overflows:
        error = np.where(power_sum(1) > min(current.accumulator.largest, current.steps.largest), np.inf, error)
    if np.any(beyond := np.abs(value) > current.accumulator.largest):
        # Where the sum itself overflows, so may terms of both signs, and that gives NaN or either infinity.
        error = np.where(beyond & (power_sum(1) - np.abs(value) > 2 * current.accumulator.largest), np.inf, error)
    underflow = current.accumulator.smallest_normal if current.flushes else current.accumulator.smallest
    return np.asarray(error + np.where(error > 0, terms * underflow, 0.0))


def _cut_terms(terms: Array | int, size: Array, power_sum: Callable[[int], Array]) -> Array:
    """A float8 unit cuts each of n terms, and the running sum once a block, toward zero at 2⁻¹³ of that sum.

    With running sums of about √Σt² + |S|, the cuts come to that times 2⁻¹³·(4·√n + n/16 + n·|S|/Σ|t|). The last part
    is the surplus of terms of one sign, whose cuts do not cancel. It fails where the signs follow the order of the sum.
    """
    cuts = float8_cuts(terms, terms * np.nan_to_num(size / power_sum(1)))
    return np.asarray(FLOAT8_ALIGNMENT * (np.sqrt(power_sum(2)) + size) * cuts)


def float8_cuts(terms: Array | int, surplus: Array) -> Array:
    """How many whole cuts those of n terms come to: 4·√n that cancel in part, one for each block, and the surplus."""
    return np.asarray(BAND_WIDTH * np.sqrt(terms) + terms / FLOAT8_BLOCK + surplus)


def order_decides(value: Array, function: Callable[..., Array], *factors: Array) -> Array | bool:
    """Where a sum that is not finite has finite terms whose Σ|t| overflows, and no NaN among its inputs.

    A partial sum may then be an infinity of either sign, and ∞ − ∞ is NaN. Beyond float64's range that befalls the
    reference too. Beyond the accumulator's, it counts only if the arithmetic allows for overflow.
    """
    current = arithmetic()
    if not (current.overflows or current.storage == FLOAT64) or np.isfinite(value).all():
        return False
    largest = min(current.accumulator.largest, current.steps.largest)
    sizes = function(*map(finite_sizes, factors))
    has_nan = np.isnan(function(*(np.where(np.isnan(each), np.nan, 0.0) for each in factors)))
    return np.asarray(~np.isfinite(value) & (sizes > largest) & ~has_nan)


def finite_sizes(x: Array) -> Array:
    """|x|, and zero for infinities and NaN."""
    return np.where(np.isfinite(x), np.abs(x), 0.0)


def _accumulated(value: Array, carried: Radius, own: Radius, unbounded: Array | bool) -> Ball:
    if arithmetic().overflows:
        unbounded = unbounded | (np.isinf(own) & np.isfinite(value))
    return rounded(value, carried + own, []).unbounded(unbounded)


def _compensated(function: Callable[..., Array], factors: Sequence[Ball], terms: Array | int, carried: Radius) -> Ball:
    value, error = sum_of_products(function, [each.value for each in factors], int(np.max(terms, initial=0)))
    radius = np.nan_to_num(error + carried, nan=np.inf, posinf=np.inf)
    return Ball(value, radius if radius.any() else 0.0)


def accumulate(add_up: Callable[[Array], Array], x: Operand, terms: Array | int, in_place: bool = False) -> Ball:
    """Any map whose outputs are plain sums of input elements: a reduction, scan, window or scatter.

    `terms` is how many elements go into each output. `in_place` marks ops that add into their output.
    """
    x, current = ball(x), arithmetic()
    value = np.asarray(add_up(x.value))
    carried = 0.0 if x.is_exact else np.asarray(add_up(x.radii))
    if x.is_integer:
        return Ball(value, carried)
    if current.is_reference:
        return _compensated(add_up, [x], terms, carried)
    error = partial(accumulation_error, terms, value, lambda power: add_up(x.magnitude**power), in_place)
    if in_place:
        current.notes.sums_kept_in.add(current.storage)
    own = error()
    if current.drifts(in_place):
        with replace(current, accumulator=current.steps, sums=Sums.TYPICAL).applied():
            by_chance = error()
        own = np.maximum(own, in_its_dtype(add_up, x.value, terms, by_chance))
    return _accumulated(value, carried, own, (carried >= OVERFLOWN) | order_decides(value, add_up, x.value))


def axes_of(ndim: int, axes: Axes) -> tuple[int, ...]:
    """Axes as NumPy takes them. None or none at all means every axis, and a scalar has no axis."""
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(axis % ndim for axis in listed) if listed and ndim else tuple(range(ndim))


def count_along(shape: Sequence[int], axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes_of(len(shape), axes))


def total(x: Operand, axes: Axes = None, keepdims: bool = False) -> Ball:
    x = ball(x)
    along = axes_of(x.ndim, axes)
    return accumulate(lambda array: np.sum(array, along, keepdims=keepdims), x, count_along(x.shape, axes))


def mean(x: Operand, axes: Axes = None, keepdims: bool = False) -> Ball:
    x = floating(x)
    return total(x, axes, keepdims) / count_along(x.shape, axes)


def contract(
    product: Callable[[Array, Array], Array],
    a: Operand,
    b: Operand,
    terms: Array | int,
    in_place: bool = False,
    some_terms: Callable[[Array, Array], tuple[Array, Array]] = lambda a, b: (a, b),
    running_sums: Callable[[], Array] | None = None,
) -> Ball:
    """Any bilinear map whose outputs are sums of `terms` products a·b: matmul, convolution, einsum.

    The factors' radii add product(|a|, rb) + product(ra, |b| + rb). A matrix unit that cuts its operands
    to a narrower format may truncate them, so each then has a relative radius of 2u of that format.
    On the fast path, Σt² is taken over the factors that `some_terms` leaves.
    """
    a, b = ball(a), ball(b)
    if a.is_integer and b.is_integer:
        return Ball(np.asarray(product(widen(a.value), widen(b.value))))
    a, b = floating(a), floating(b)
    cut = arithmetic().operands
    if cut is not None:
        a, b = (factor.widened(2 * cut.u * factor.magnitude) for factor in (a, b))
    value = np.asarray(product(a.value, b.value))
    carried: Radius = 0.0
    unbounded: Array | bool = False
    (a, a_unbounded), (b, b_unbounded) = _bounded_part(a), _bounded_part(b)
    if not b.is_exact:
        carried = product(a.magnitude, b.radii)
    if not a.is_exact:
        carried = carried + product(a.radii, b.magnitude + b.radius)
    if a_unbounded is not None:
        unbounded = product(a_unbounded, np.ones(b.shape)) > 0
    if b_unbounded is not None:
        unbounded = unbounded | (product(np.ones(a.shape), b_unbounded) > 0)
    if not (a.is_exact and b.is_exact) and not np.isfinite(value).all():
        unbounded = unbounded | _infinity_times_maybe_zero(product, a, b)
    if arithmetic().is_reference:
        return _compensated(product, [a, b], terms, carried).unbounded(unbounded)
    unbounded = unbounded | order_decides(value, product, a.value, b.value)

    def power_sum(power: int) -> Array:
        if power == 2 and arithmetic().is_fast_path and not (a.is_complex or b.is_complex):
            sums = _at_most_the_square_sum(product, *some_terms(a.value, b.value), int(np.max(terms)))
            if sums is not None:
                return sums
        return product(_power(a, power), _power(b, power))

    own = accumulation_error(terms, value, power_sum, in_place, of_products=True, running_sums=running_sums)
    return _accumulated(value, carried, own, unbounded)


def _infinity_times_maybe_zero(product: Callable[[Array, Array], Array], a: Ball, b: Ball) -> Array:
    """Where an infinite factor meets one whose ball holds zero, like a flushed subnormal. That term may be NaN."""
    infinite = [np.isinf(each.value).astype(np.float64) for each in (a, b)]
    doubtful = [may_be_zero(each).astype(np.float64) for each in (a, b)]
    return np.asarray(product(infinite[0], doubtful[1]) + product(doubtful[0], infinite[1]) > 0)


def _at_most_the_square_sum(product: Callable[[Array, Array], Array], a: Array, b: Array, terms: int) -> Array | None:
    """Σa²b² from float32, lowered by the most that its roundings can add. None beyond that format's range."""
    with np.errstate(all="ignore"):
        left, right = (np.square(each, dtype=np.float32) for each in (a, b))
        sums = np.asarray(product(left, right), np.float64)
    peaks = [float(each.max(initial=0.0)) for each in (sums, left, right)]
    if not math.isfinite(sum(peaks)):
        return None
    sums *= max(0.0, 1 - 2 * FLOAT32.u * (terms + 4))
    sums -= terms * FLOAT32.smallest * (1 + peaks[1] + peaks[2])
    return np.maximum(sums, 0.0, out=sums if sums.ndim else None)


def _power(x: Ball, power: int) -> Array:
    return np.square(x.value) if power == 2 and not x.is_complex else x.magnitude**power


def _bounded_part(x: Ball) -> tuple[Ball, Array | None]:
    """The ball without its infinite radii, which a product with zero would turn into NaN, and their places."""
    if x.is_exact and not arithmetic().overflows:
        return x, None
    unbounded = (x.radii >= OVERFLOWN) | overflowed([x])
    if not np.any(unbounded):
        return x, None
    return Ball(x.value, np.where(unbounded, 0.0, x.radius)), np.broadcast_to(unbounded, x.shape).astype(np.float64)


def matmul(a: Operand, b: Operand) -> Ball:
    a, b = ball(a), ball(b)
    terms = a.shape[-1]
    some = max(terms // 4, min(terms, LONG_PRODUCT)) if b.ndim > 1 else terms

    def some_terms(a: Array, b: Array) -> tuple[Array, Array]:
        return a[..., :some], b[..., :some, :] if some < terms else b

    return contract(np.matmul, a, b, terms, False, some_terms, partial(_largest_running_sum, a.value, b.value))


def _largest_running_sum(a: Array, b: Array) -> Array:
    """At the ends of as many equal parts as a split product may have."""
    parts = np.array_split(a, FEW_TERMS, -1), np.array_split(b, FEW_TERMS, max(b.ndim - 2, 0))
    return reduce(np.maximum, map(finite_sizes, itertools.accumulate(map(np.matmul, *parts))))
