"""Tests of a sample against its distribution, with bounds that hold at every sample size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ulprit.numerics.ball import Ball
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, format_of
from ulprit.rules.movement.conversion import native, nearest
from ulprit.rules.rule import Property

Parameter: TypeAlias = "Array | float"

FALSE_ALARM = 1e-12  # chosen: for one test of one call; a smaller chance widens the bounds only as √log(1/α)
_LOG_ODDS = math.log(2 / FALSE_ALARM)
FEWEST_DRAWS = math.ceil(_LOG_ODDS / 2)  # with fewer, every sample passes
# chosen: these trade power for time. Draws that share their parameters are only sorted; others each need their own CDF.
MOST_ALIKE_DRAWS, MOST_UNLIKE_DRAWS = 2**20, 2**16
QUANTILES = 512  # chosen: ranks that are compared; a gap in the CDF loses at most about 1/512 between two
# A draw is scaled and shifted in its own type: a rounding each for the variate, the parameter, and both steps.
ROUNDINGS = 4
OPENING_LENGTH = 32  # chosen: long enough to hold that many different values, even of a 16-bit type
OPENING_VARIETY = 20  # chosen: so that a chance recurrence (20⁻²⁰ at each place) is far below FALSE_ALARM


def within(draws: Array, low: Parameter, high: Parameter, whole: bool = False) -> Array:
    """The draws, with each one that is NaN, outside [low, high] or not whole replaced by one that is possible."""
    values, own = native(draws), format_of(draws.dtype)
    if own is None:
        limits = (0, 1) if draws.dtype.kind == "b" else (np.iinfo(draws.dtype).min, np.iinfo(draws.dtype).max)
        values = values.view(np.uint8) if draws.dtype.kind == "b" else values
        low, high = max(low, limits[0]), min(high, limits[1])
    else:  # a draw beyond the type's range overflows
        low, high = np.where(low < -own.largest, -np.inf, low), np.where(high > own.largest, np.inf, high)
    fractional = whole and own is not None and not np.array_equal(values, np.rint(values))
    if not draws.size or (
        not fractional and values.min().item() >= np.max(low) and values.max().item() <= np.min(high)
    ):
        return draws
    if own is None:
        return np.asarray(np.clip(values, low, high))
    values = values.astype(np.float64)
    possible = np.clip(np.nan_to_num(np.rint(values) if whole else values, posinf=np.inf, neginf=-np.inf), low, high)
    return np.where(np.isnan(low) | np.isnan(high), values, possible)


def blur(draws: Array, size: Parameter) -> Array:
    """How far rounding may have moved a draw whose terms have this size. Tiny draws may be clamped or flushed."""
    own = format_of(draws.dtype) or FLOAT64
    return np.asarray(ROUNDINGS * own.u * np.minimum(size, own.largest) + 2 * own.smallest_normal)


def follows(
    draws: Array,
    cdf: Callable[..., Array],
    *parameters: Parameter,
    offset: Parameter = 0.0,
    discrete: bool = False,
    slack: float = 0.0,
) -> list[Property]:
    """Whether independent draws have the distribution `cdf(x, *parameters)`.

    F(x) is uniform, so by the Dvoretzky–Kiefer–Wolfowitz inequality its k-th smallest of n values is within
    √(ln(2/α)/2n) + 1/2n of (k − ½)/n, except with probability α. Two more terms are for finite precision: each
    draw stands for everything within its `blur`, where `offset` is what was added to it, and the uniform
    variates behind it may have only as many bits as its type, which moves F by 2u. `slack` is the op's own.

    Whole draws are spread evenly over [x, x + 1), and F is interpolated there, which keeps it uniform.
    """
    if draws.size < FEWEST_DRAWS:
        return []
    alike = all(np.size(each) == 1 for each in parameters)
    stride = (draws.size // (MOST_ALIKE_DRAWS if alike else MOST_UNLIKE_DRAWS)) | 1  # odd, to visit every lane

    def sampled(values: Parameter) -> Array:
        if np.size(values) == 1:
            return np.reshape(values, ()).astype(np.float64)
        return np.broadcast_to(values, draws.shape).flat[::stride].astype(np.float64)

    x, own = native(draws.reshape(-1)[::stride]), format_of(draws.dtype)
    count = x.size
    ranks = np.linspace(0, count - 1, min(count, QUANTILES)).astype(int)
    if discrete:
        x = x + np.random.default_rng(0).random(count)
    x = (np.sort(x)[ranks] if alike else x).astype(np.float64)
    reach = blur(draws, np.abs(x) + np.abs(sampled(offset)))
    if own is not None and discrete:
        reach = np.where(np.abs(x) < 2**own.bits, 0.0, reach)
    function, values = _interpolated(cdf) if discrete else cdf, [sampled(each) for each in parameters]
    largest = (own or FLOAT64).largest
    low = np.nan_to_num(function(np.minimum(x, largest) - reach, *values), nan=0.0)
    high = np.nan_to_num(function(np.maximum(x, -largest) + reach, *values), nan=1.0)
    if not alike:
        low, high = np.sort(low)[ranks], np.sort(high)[ranks]
    levels = (ranks + 0.5) / count
    bound = math.sqrt(_LOG_ODDS / (2 * count)) + 0.5 / count + 2 * max((own or FLOAT32).u, FLOAT32.u) + slack
    tests = [Property("its distribution's quantiles", np.clip(levels, low, high), Ball(levels, bound))]
    return tests + _never_repeats(draws) if alike else tests


def _interpolated(cdf: Callable[..., Array]) -> Callable[..., Array]:
    def continuous(x: Array, *parameters: Array) -> Array:
        whole = np.floor(x)
        below = cdf(whole - 1, *parameters)
        return np.asarray(below + (x - whole) * (cdf(whole, *parameters) - below))

    return continuous


def _never_repeats(draws: Array) -> list[Property]:
    """A generator whose counter wraps starts over, which its distribution hardly shows.

    The probabilities of m different values multiply to at most m⁻ᵐ, in any distribution. So an opening run
    with 20 different values recurs at a given later place with a probability below 10⁻²⁶.
    """
    flat = draws.reshape(-1).view(f"u{draws.itemsize}")
    opening = flat[:OPENING_LENGTH]
    if flat.size < 2 * OPENING_LENGTH or np.unique(opening).size < OPENING_VARIETY:
        return []
    places = np.flatnonzero(flat[OPENING_LENGTH : flat.size - OPENING_LENGTH + 1] == opening[0]) + OPENING_LENGTH
    for step, value in enumerate(opening):
        if places.size:
            places = places[flat[places + step] == value]
    return [Property("how often its first draws recur", np.asarray(places.size), np.asarray(0))]


def share(name: str, hits: Array, chance: float) -> list[Property]:
    """Whether each of n events has this chance p, by Bernstein's inequality: √(2p(1 − p)L/n) + 2L/3n, L = ln(2/α).

    It also holds for draws without replacement. Comparing float32 variates with p moves it by 2u.
    """
    if not hits.size:
        return []
    bound = math.sqrt(2 * chance * (1 - chance) * _LOG_ODDS / hits.size) + 2 * _LOG_ODDS / (3 * hits.size)
    seen = np.count_nonzero(nearest(hits, np.dtype(bool))) / hits.size
    return [Property(name, np.asarray(seen), Ball(np.asarray(chance), bound + 2 * FLOAT32.u))]
