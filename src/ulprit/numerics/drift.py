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
SHORTEST_RUN = 16  # chosen: elements of the flat array. A run of fewer terms stays within the typical band
BLOCKS_PER_DOUBLING = 2  # chosen: lengths: time against the chance to miss a run

AddUp: TypeAlias = Callable[[Array], Array]


def in_its_dtype(add_up: AddUp, x: Array, terms: Array | int, by_chance: Radius) -> Array:
    """The error of independent roundings, plus Σ|e| as far as the `Drift` allows.

    e = t − round(t/g)·g, where g is the ULP of Σ|t|. Adding t to a partial sum rounds it to that sum's grid, and no
    finer grid gives a larger |e|. So this holds for every order of adding single terms to nearest, and a sum whose
    terms all lie on that grid is exact. It does not hold for a truncating adder.
    Under `BY_CHANCE`, g only says which sums are exact, and is the ULP of the largest likely partial sum.
    """
    x, current = np.where(np.isfinite(x), x, 0.0), arithmetic()
    sizes = np.asarray(add_up(np.abs(x)))
    if current.drift is Drift.BY_CHANCE:  # partial sums then stay within four deviations of the total
        sizes = np.minimum(sizes, np.sqrt(BEYOND_CHANCE * add_up(np.abs(x) ** 2)) + np.abs(add_up(x)))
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
    """Whether |Σφ·t|² > 16·Σt² + 2·S², as for sorted terms or a wave, whose errors may cancel in Σe.

    φ is a random phase for each block of neighbours in C order, which is taken for the order of addition. It keeps runs
    of about the block's length from cancelling. One huge term hides all runs, so their signs are tried alone too.
    That still misses runs that show only in the terms' mean, beside a huge term.
    """
    draws, places = np.random.default_rng(0), np.arange(x.size).reshape(x.shape)
    lengths = np.geomspace(SHORTEST_RUN, max(x.size, 1), BLOCKS_PER_DOUBLING * x.size.bit_length(), dtype=int)
    found = np.asarray(False)
    for terms in (x, np.sign(x)):
        least = BEYOND_CHANCE * add_up(np.abs(terms) ** 2) + 2 * np.abs(add_up(terms)) ** 2
        for length in lengths:
            phases = np.exp(2j * np.pi * draws.random(x.size // length + 1))
            turned = terms * phases[places // length]
            found = found | (np.abs(add_up(turned.real) + 1j * add_up(turned.imag)) ** 2 > least)  # some add only reals
    return found
