"""Sums that are kept in their own dtype, whose roundings need not be independent."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import Drift, arithmetic
from ulprit.numerics.ball import Radius
from ulprit.numerics.formats import Array

DRIFTING_TERMS = 5  # up to here, the 2√m roundings of a short sum cover all m = n − 1
BEYOND_CHANCE = 16  # chosen: four deviations, squared
BLOCKS_PER_DOUBLING = 2  # chosen: lengths: time against the chance to miss a run

AddUp: TypeAlias = Callable[[Array], Array]


def in_its_dtype(add_up: AddUp, x: Array, terms: Array | int, by_chance: Radius) -> Array:
    """The error of independent roundings, plus Σ|e| as far as the `Drift` allows.

    e = t − round(t/g)·g, where g is the ULP of Σ|t|. Adding t to a partial sum rounds it to that sum's grid, and no
    finer grid gives a larger |e|. So this holds for every order of adding single terms to nearest, and a sum whose
    terms all lie on that grid is exact. It does not hold for a truncating adder.
    """
    x, current = np.where(np.isfinite(x), x, 0.0), arithmetic()
    sizes = np.asarray(add_up(np.abs(x)))
    coarsest = np.where((terms > DRIFTING_TERMS) & (sizes > 0), current.steps.ulp(sizes), 0.0)
    bound = np.zeros(sizes.shape)
    for grid in np.unique(coarsest[coarsest > 0]):
        bound = np.where(coarsest == grid, grid * add_up(np.abs(_off_the_grid(x, grid))), bound)
    if current.drift is Drift.OF_UNLIKE_TERMS:
        drifts = ~(_are_alike(add_up, x, terms, coarsest) | _come_in_runs(add_up, x))
    else:
        drifts = np.asarray(current.drift is Drift.OF_ALL)
    return np.where(bound > 0, by_chance + bound * drifts, 0.0)


def _off_the_grid(x: Array, grid: float) -> Array:
    return np.asarray(x / grid - np.rint(x / grid))


def _are_alike(add_up: AddUp, x: Array, terms: Array | int, coarsest: Array) -> Array:
    """Whether |Σe|² > min(16, n/2)·Σ|e|² on some grid from g down to g/n, as for nearly equal or tiny terms."""
    are_alike, halvings = np.zeros(coarsest.shape, bool), np.arange(int(np.max(terms, initial=0)).bit_length())
    for grid in np.unique(np.unique(coarsest[coarsest > 0])[:, None] / 2.0**halvings):
        errors = _off_the_grid(x, grid)
        least = np.minimum(BEYOND_CHANCE, terms / 2) * add_up(np.abs(errors) ** 2)
        are_alike |= (grid <= coarsest) & (coarsest <= grid * terms) & (np.abs(add_up(errors)) ** 2 > least)
    return are_alike


def _come_in_runs(add_up: AddUp, x: Array) -> Array:
    """Whether partial sums outgrow √Σt² + |S|, as for sorted terms or a wave. The errors of such runs may cancel in Σe.

    Each block of neighbours gets a random phase, which keeps the runs of about its length from cancelling. Blocks of
    every length are tried, so a run of a hundred terms is nearly always found, and a shorter one hardly matters.
    """
    draws, places = np.random.default_rng(0), np.arange(x.size).reshape(x.shape)
    least = BEYOND_CHANCE * add_up(np.abs(x) ** 2) + 2 * np.abs(add_up(x)) ** 2
    found = np.zeros(np.shape(least), bool)
    for length in np.geomspace(BEYOND_CHANCE, max(x.size, 1), BLOCKS_PER_DOUBLING * x.size.bit_length(), dtype=int):
        phases = np.exp(2j * np.pi * draws.random(x.size // length + 1))
        found |= np.abs(add_up(x * phases[places // length])) ** 2 > least
    return found
