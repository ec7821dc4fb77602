"""Mean, variance and standard deviation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ulprit.numerics.arithmetic import Sums, arithmetic, shortcut
from ulprit.numerics.ball import Ball, floating
from ulprit.numerics.formats import Array
from ulprit.numerics.functions import sqrt
from ulprit.numerics.sums import BAND_WIDTH, Axes
from ulprit.rules.reductions.blocks import Source, count_of, mean_of, squeezed, total_of
from ulprit.rules.rule import rule

ONE_PASS = "it takes the variance as E[x²] − E[x]², which cancels when the mean is large"


def squared_size(x: Ball) -> Ball:
    return (x * x.conj()).real


def takes_one_pass() -> bool:
    return shortcut(ONE_PASS)


@dataclass(frozen=True)
class Moments:
    """`scatter` is the sum of squared deviations from the mean. Reduced axes are kept."""

    count: int
    mean: Ball
    scatter: Ball

    def variance(self, correction: float = 0) -> Ball:
        if self.count > correction:
            return self.scatter / (self.count - correction)
        return self.scatter / 0.0  # no degrees of freedom: infinite, or NaN if the scatter may be zero


def moments(x: Source, axes: Axes) -> Moments:
    """Two passes, Welford's updates and Chan's merges are all sound.

    On top of its own sum's error, the scatter S of n values gets
    - n·r² from two passes, where r is the error of the mean: its first-order effect cancels;
    - 2·√(n·S)·δ from a running mean that is off by δ (Chan, Golub and LeVeque). Updates correct that mean's
      error as they go, so δ is the statistical band 4·√n·u·|mean|, unless the worst case is asked for.
    Neither grows with mean², as the error of E[x²] − E[x]² does.
    """
    count, current = count_of([x], axes), arithmetic()
    mean = mean_of(floating, [x], axes)
    scatter = total_of(lambda x, centre: squared_size(x - centre), [x, Ball(mean.value)], axes)
    # chosen: 2n caps the band for few values, at two roundings an update.
    drift = min(BAND_WIDTH * math.sqrt(count), 2 * count) * current.accumulator.u * mean.magnitude
    if current.sums is Sums.WORST:
        drift = mean.radii
    of_the_drift = 2 * np.sqrt(count * scatter.value) * drift if current.has_running_means else 0
    scatter = scatter.widened(count * np.square(mean.radius) + of_the_drift)
    # Where the mean is below the deviation, less than a bit cancels.
    is_far = bool(np.any(count * np.square(np.abs(mean.value)) > scatter.value))
    current.notes.has_a_far_mean |= is_far
    if is_far and takes_one_pass():
        scatter = scatter.widened((total_of(squared_size, [x], axes) - count * squared_size(mean)).radius)
    # Infinite data gives NaN, so an infinite scatter means that the reference overflowed.
    return Moments(count, mean, scatter.unbounded(np.isinf(scatter.value) | np.isinf(mean.radius)))


@rule("var_mean")
def var_mean(x: Array, dim: Axes, *, correction: float | None, keepdim: bool) -> tuple[Ball, Ball]:
    found = moments(x, dim)
    mean = found.mean
    if np.isinf(mean.value).any():
        mean = mean.unbounded(np.isinf(mean.value) & shortcut("its running mean turns an infinity into NaN"))
    variance = found.variance(1 if correction is None else correction)
    return squeezed(variance, dim, keepdim), squeezed(mean, dim, keepdim)


@rule("std_mean")
def std_mean(x: Array, dim: Axes, *, correction: float | None, keepdim: bool) -> tuple[Ball, Ball]:
    variance, mean = var_mean(x, dim, correction=correction, keepdim=keepdim)
    return sqrt(variance).unbounded(takes_one_pass() & (variance.radius > variance.value)), mean


# The mean that follows has no output to be compared with.
rule("var")(var_mean)
rule("std")(std_mean)
