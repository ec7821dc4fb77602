"""The allowed error of a reduction over ranks, for single elements and for the checksums of blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.collectives.digests import Digest, Reduction, block_length
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, Format, format_of

DEVIATIONS = 9.0  # chosen: by Hoeffding, a sound block exceeds them with a probability below 2·exp(-9²/2) = 5e-18
_EXACT: dict[Reduction, np.ufunc] = {
    Reduction.PRODUCT: np.multiply,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
    Reduction.BAND: np.bitwise_and,
    Reduction.BOR: np.bitwise_or,
    Reduction.BXOR: np.bitwise_xor,
}


@dataclass(frozen=True)
class Fit:
    """With one entry for each sampled element, or for each block."""

    got: Array
    expected: Array
    allowance: Array
    wrong: Array
    undecided: Array

    @property
    def ratios(self) -> Array:
        """Error over allowance. Where there is no such figure, infinity if it is wrong and else zero."""
        ratios = np.abs(self.got.astype(np.float64) - self.expected.astype(np.float64)) / self.allowance
        return np.where(np.isfinite(ratios) & ~self.undecided, ratios, np.where(self.wrong, np.inf, 0.0))


def fits(
    reduction: Reduction, given: Sequence[Digest], got: Digest, times: Array | None = None, truncates: bool = False
) -> list[Fit]:
    """Of the sample, and then of the blocks if there are any.

    `times` says how often each rank counts in a sum. A backend that `truncates` errs as if it had one bit less.
    """
    assert got.sample is not None
    form, samples = format_of(got.dtype), np.stack([np.asarray(each.sample) for each in given])
    times = np.ones(len(given), np.int64) if times is None else times
    blocks = None if got.blocks is None else np.stack([np.asarray(each.blocks) for each in given], axis=1)
    if form is None:
        found = [_of_integers(reduction, samples, got.sample, got.dtype, times)]
        if blocks is not None and got.blocks is not None:
            found.append(_of_integers(reduction, blocks[0], got.blocks[0], got.dtype, times))
        return found
    form = replace(form, bits=form.bits - truncates)
    if reduction in (Reduction.MIN, Reduction.MAX):
        return [_of_extremes(_EXACT[reduction], samples, got.sample)]
    if reduction is Reduction.PRODUCT:
        return [_of_products(form, samples, got.sample)]
    if reduction not in (Reduction.SUM, Reduction.AVG):
        raise NoJudgement(f"{reduction} has no definition for floating-point numbers")
    found = [_of_sums(_Sum(form, times, reduction is Reduction.AVG), samples, got.sample)]
    if blocks is not None and got.blocks is not None:
        length = block_length(got.size, blocks.shape[2])
        found.append(_of_blocks(_Sum(form, times, reduction is Reduction.AVG), blocks, got.blocks, length))
    return found


def _exactly(got: Array, expected: Array, wrong: Array) -> Fit:
    return Fit(got, expected, np.zeros(len(got)), wrong, np.zeros(len(got), bool))


def _of_integers(reduction: Reduction, terms: Array, got: Array, dtype: np.dtype, times: Array) -> Fit:
    """Exact modulo the dtype's range, which holds for signed sums of blocks too. A sum of booleans is their `or`."""
    if reduction is Reduction.AVG:
        raise NoJudgement("backends round an average of integers in different ways")
    if reduction is Reduction.SUM:
        expected = (times @ terms).astype(dtype)
    else:
        expected = _EXACT[reduction].reduce(terms.astype(dtype), axis=0).astype(dtype)
    return _exactly(got.astype(dtype), expected, got.astype(dtype) != expected)


def _of_extremes(choose: np.ufunc, terms: Array, got: Array) -> Fit:
    """Exact. Backends pass a NaN on or compare with it, so beside one, any rank's value may come out."""
    expected = choose.reduce(terms, axis=0)
    is_any = np.isnan(got) | (terms == got).any(axis=0)
    return _exactly(got, expected, np.where(np.isnan(expected), ~is_any, got != expected))


def _growth(u: float, roundings: int) -> float:
    return math.expm1(roundings * math.log1p(u))


def _of_products(form: Format, terms: Array, got: Array) -> Fit:
    """|error| ≤ ((1 + u)ⁿ⁻¹ - 1)·|product| for n ranks in any order, and as much again in float64 for the reference.

    It stops holding where some order leaves the normal range. A result beyond the bound is undecided there.
    """
    expected, sizes, steps = terms.prod(axis=0), np.abs(terms), len(terms) - 1
    growth = _growth(form.u, steps) + _growth(FLOAT64.u, 2 * steps)
    lowest, highest = np.where(sizes > 0, np.minimum(sizes, 1), 1).prod(axis=0), np.maximum(sizes, 1).prod(axis=0)
    is_in_range = (lowest >= form.smallest_normal * (1 + growth)) & (highest * (1 + growth) <= form.largest)
    allowance = growth * np.abs(expected)
    is_near = np.isfinite(expected) & (np.abs(got - expected) <= allowance)
    is_off = ~(is_near | (got == expected) | (np.isnan(got) & np.isnan(expected)))
    return Fit(got, expected, allowance, is_off & is_in_range, is_off & ~is_in_range)


@dataclass(frozen=True)
class _Sum:
    """One element's |error| ≤ growth·Σ|xᵣ| + floor, where growth = (1 + u)ᵏ - 1.

    n ranks need k = n - 1 additions in any ring or tree, each rounded to nearest in the tensor's own dtype or wider.
    An average has two more roundings, of 1/n and of the products with it, and is scaled by 1/n. The floor is for
    underflow. It does not hold for a backend that compresses what it sends, or that truncates.
    """

    form: Format
    times: Array
    is_average: bool

    @property
    def scale(self) -> float:
        return 1 / len(self.times) if self.is_average else 1.0

    @property
    def growth(self) -> float:
        return _growth(self.form.u, max(int(self.times.sum()) - 1, 0) + 2 * self.is_average)

    @property
    def floor(self) -> float:
        """Each operand and result may be flushed in formats with float32's range or more, and in no narrower one."""
        may_flush = self.form.smallest_normal <= FLOAT32.smallest_normal
        lost = 2 * self.form.smallest_normal if may_flush else self.form.smallest * self.is_average
        return len(self.times) * lost * (1 + self.growth)

    def total(self, terms: Array) -> Array:
        """A rank that does not count adds no NaN either."""
        return np.asarray((self.times[:, None] * terms)[self.times > 0].sum(axis=0))

    def may_overflow(self, peaks: Array) -> Array:
        return np.asarray(self.total(np.where(np.isfinite(peaks), peaks, 0)) * (1 + self.growth) > self.form.largest)


def _of_sums(law: _Sum, terms: Array, got: Array) -> Fit:
    """The bound of `_Sum`, and n + 2 roundings in float64 for the reference.

    An infinity or NaN among the terms has to come out. One may also arise where the magnitudes add up to too much.
    """
    sizes, expected = np.abs(terms), law.total(terms) * law.scale
    allowance = (law.growth + _growth(FLOAT64.u, len(terms) + 2)) * law.total(sizes) * law.scale + law.floor
    is_plain, may_overflow = np.isfinite(law.total(terms * 0)), law.may_overflow(sizes)
    is_near = is_plain & np.isfinite(allowance) & (np.abs(got - expected) <= allowance)
    is_alike = (got == expected) | (np.isnan(got) & np.isnan(expected))
    is_off = ~(is_near | is_alike | (may_overflow & ~np.isfinite(got)))
    # 8-bit formats may saturate, and then no bound holds.
    is_open = is_plain & (~np.isfinite(allowance) | (may_overflow & (law.form.bits <= 4)))
    return Fit(got, expected, allowance, is_off & ~is_open, is_off & is_open)


def _of_blocks(law: _Sum, given: Array, got: Array, length: int) -> Fit:
    """|Σ sᵢ·eᵢ| ≤ min(√m, 9)·(growth·Σᵣ‖xᵣ‖₂ + √m·floor), for a block of m errors eᵢ with random signs sᵢ.

    The bracket bounds ‖e‖₂, by `_Sum` and the triangle inequality. √m is Cauchy-Schwarz. 9 is Hoeffding's bound, which
    assumes only that the errors do not depend on the signs. The checksums' own m + n + 2 roundings in float64 are added
    in the worst case. A block with an infinity or NaN is undecided, except that one among the terms has to come out.
    """
    (sums, norms, peaks), root = given, math.sqrt(length)
    expected, size = law.total(sums) * law.scale, law.total(norms) * law.scale
    allowance = min(root, DEVIATIONS) * (law.growth * size + root * law.floor)
    allowance = allowance + _growth(FLOAT64.u, length + len(sums) + 2) * root * size * (2 + law.growth)
    is_plain, is_finite, may_overflow = np.isfinite(law.total(peaks * 0)), np.isfinite(got[2]), law.may_overflow(peaks)
    is_bounded = is_plain & is_finite & np.isfinite(allowance + expected + got[0])
    is_bounded &= ~(may_overflow & (law.form.bits <= 4))
    wrong = (is_bounded & (np.abs(got[0] - expected) > allowance)) | (~is_plain & is_finite)
    wrong |= is_plain & ~is_finite & ~may_overflow
    return Fit(got[0], expected, allowance, wrong, ~is_bounded & ~wrong)
