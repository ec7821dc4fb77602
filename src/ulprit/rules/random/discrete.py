"""Draws of whole numbers, permutations and categories."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, format_of, widen
from ulprit.rules.movement.conversion import native, nearest, require_shape
from ulprit.rules.random.continuous import TAIL
from ulprit.rules.random.statistics import FEWEST_DRAWS, Parameter, blur, follows, share, within
from ulprit.rules.rule import Expected, Outputs, Property, rule
from ulprit.verdicts import Kind

# Below this range PyTorch takes the remainder of a 32-bit word, and above it that of a 64-bit one.
SHORT_RANGE = 2**28
# chosen: to cover the gap between the CDFs where GPU libraries draw from a normal distribution, at rates of thousands.
POISSON_SLACK = 2.0**-8


def _integers(got: Array, shape: Sequence[int], low: int, high: int) -> list[Expected]:
    """Uniform on [low, high). A 32-bit word modulo r favours low values, which moves F by r/2³⁴ at most."""
    require_shape(got, shape)
    size = high - low
    slack = size / 2**34 if size < SHORT_RANGE else 0.0
    test = follows(got, lambda x: np.clip((x - low + 1) / float(size), 0, 1), discrete=True, slack=slack)
    own = format_of(got.dtype)
    if own is None or max(-low, high) <= 2**own.bits:
        return [within(got, low, high - 1, whole=True), *test]
    bottom, top = np.asarray(float(low)), np.asarray(float(high - 1))  # these are rounded like the draws
    return [within(got, bottom - own.ulp(bottom) / 2, top + own.ulp(top) / 2, whole=True), *test]


@rule("randint")
def randint(*args: Any, got: Outputs) -> list[Expected]:
    *low, high, size = args
    return _integers(got[0], size, low[0] if low else 0, high)


@rule("randint_like")
def randint_like(x: Array, first: int | Array, high: int | None = None, *, got: Outputs) -> list[Expected]:
    return _integers(got[0], x.shape, *((0, int(first)) if high is None else (int(first), high)))


@rule("random")
def random(x: Array, *bounds: int | None, got: Outputs) -> list[Expected]:
    """Without an upper bound, it goes up to the largest number below which the type holds every integer."""
    low, high = [0, 0, *bounds][-2:] if bounds else (0, None)
    if high is None:
        own = format_of(x.dtype)
        high = 1 + (2**own.bits if own else 1 if x.dtype.kind == "b" else int(np.iinfo(x.dtype).max))
    return _integers(got[0], x.shape, low or 0, high)


@rule("randperm")
def randperm(length: int, *, got: Outputs) -> list[Expected]:
    require_shape(got[0], [length])
    values, half = native(got[0]), length // 2
    permutation = Property("its sorted elements", np.sort(values), np.arange(length))
    mixed = share("the share of small numbers in its first half", values[:half] < half, half / max(length, 1))
    return [got[0], permutation, *mixed]


def coin_flips(draws: Array, chance: Parameter) -> list[Expected]:
    """A chance of 0 or 1 leaves no choice."""
    chances = widen(np.asarray(chance))
    flips = nearest(draws, np.dtype(bool))
    possible = nearest((flips | (chances >= 1)) & (chances > 0), draws.dtype)
    if chances.size == 1:
        return [possible, *share("the share of ones", flips, chances.item())]
    # A chance may be compared with a variate of its own type.
    slack = 2 * (format_of(np.asarray(chance).dtype) or FLOAT64).u
    test = follows(
        flips, lambda x, p: np.where(x < 0, 0, np.where(x < 1, 1 - p, 1)), chances, discrete=True, slack=slack
    )
    return [possible, *test]


@rule("bernoulli")
def bernoulli(x: Array, chance: Parameter | None = None, *, got: Outputs) -> list[Expected]:
    require_shape(got[0], x.shape)
    return coin_flips(got[0], x if chance is None else chance)


@rule("geometric")
def geometric(x: Array, chance: float, *, got: Outputs) -> list[Expected]:
    require_shape(got[0], x.shape)
    decay = math.log1p(-chance)
    top = math.ceil(TAIL / -decay)
    if format_of(x.dtype) is None and np.iinfo(x.dtype).max < top:
        raise NoJudgement("its draws may be too large for their integer type", Kind.INCONCLUSIVE)
    test = follows(got[0], lambda x: -np.expm1(decay * np.maximum(x, 0)), discrete=True)
    return [within(got[0], 1, top, whole=True), *test]


@rule("poisson")
def poisson(rates: Array, generator: object, *, got: Outputs) -> list[Expected]:
    """P(|X − λ| > √(2λt) + t) ≤ 2e⁻ᵗ, by Bernstein's inequality."""
    require_shape(got[0], rates.shape)
    rate = widen(rates)
    reach = np.where(rate > 0, np.sqrt(2 * rate * TAIL) + TAIL + blur(got[0], rate), 0.0)
    test = follows(
        got[0], lambda x, rate: np.where(x < 0, 0, special.pdtr(x, rate)), rate, discrete=True, slack=POISSON_SLACK
    )
    return [within(got[0], np.maximum(rate - reach, 0), rate + reach, whole=True), *test]


@rule("binomial")
def binomial(counts: Array, chances: Array, generator: object, *, got: Outputs) -> list[Expected]:
    count, chance = np.broadcast_arrays(np.maximum(widen(counts), 0), np.clip(widen(chances), 0, 1))
    require_shape(got[0], count.shape)
    if np.any(count != np.rint(count)):
        raise NoJudgement("a binomial with a count that is no whole number is unspecified", Kind.INCONCLUSIVE)

    def cdf(x: Array, n: Array, p: Array) -> Array:
        return np.where(x < 0, 0, np.where(x >= n, 1, special.betainc(n - x, x + 1, 1 - p)))

    possible = within(got[0], count * np.floor(chance), count * np.ceil(chance), whole=True)
    return [possible, *follows(got[0], cdf, count, chance, discrete=True)]


@rule("multinomial")
def multinomial(weights: Array, count: int, replacement: bool, *, got: Outputs) -> list[Expected]:
    """Only categories with weight are picked. Without replacement none is picked twice, so they may run out."""
    require_shape(got[0], (*weights.shape[:-1], count))
    if not got[0].size:
        return [got[0]]
    rows, picks = np.atleast_2d(native(weights)), np.atleast_2d(within(got[0], 0, weights.shape[-1] - 1))
    possible = np.take_along_axis(rows, picks, 1) > 0
    tests = []
    if not replacement:
        available = np.minimum(np.count_nonzero(rows, axis=1), count)
        possible |= np.arange(count) >= available[:, None]
        repeats = np.count_nonzero(np.diff(np.sort(picks)) == 0, axis=1)
        tests.append(Property("how many picks of a row are repeats", repeats, np.zeros_like(repeats)))
    expected = np.where(possible, picks, rows.argmax(1)[:, None]).reshape(got[0].shape)
    return [expected, *tests, *_follows_weights(picks if replacement else picks[:, :1], weights)]


def _follows_weights(picks: Array, weights: Array) -> list[Property]:
    """Kernels round the weights' quotients in their own type, and add k of them in float32, which moves F by k·u."""
    if picks.size < FEWEST_DRAWS:
        return []
    sums = np.cumsum(np.atleast_2d(widen(weights)), axis=1)
    levels = np.pad(sums / sums[:, -1:], [(0, 0), (1, 0)])
    slack = float(blur(weights, 1.0)) + weights.shape[-1] * FLOAT32.u

    def cdf(x: Array, row: Array) -> Array:
        return np.asarray(levels[row.astype(int), np.clip(x + 1, 0, weights.shape[-1]).astype(int)])

    return follows(picks, cdf, np.arange(len(picks))[:, None], discrete=True, slack=slack)
