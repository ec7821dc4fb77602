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
TURNS = 1000  # chosen: radians for a factor of e, so that neighbours in bfloat16 get unrelated phases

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
        drifts = ~_are_alike(add_up, x, terms, coarsest)
    else:
        drifts = np.asarray(current.drift is Drift.OF_ALL)
    return np.where(bound > 0, by_chance + bound * drifts, 0.0)


def _off_the_grid(x: Array, grid: float) -> Array:
    return np.asarray(x / grid - np.rint(x / grid))


def _are_alike(add_up: AddUp, x: Array, terms: Array | int, coarsest: Array) -> Array:
    """Whether |Σe|² > min(16, n/2)·Σ|e|², as for n equal e.

    Nearly equal terms have that on some grid from g down to g/n, and so do all that are far below g. Groups of opposite
    sign may cancel on every grid, so a phase that depends only on a term's size is tried as e too.
    """

    def add_up_alike(errors: Array) -> Array:
        least = np.minimum(BEYOND_CHANCE, terms / 2) * add_up(np.abs(errors) ** 2)
        return np.asarray(np.abs(add_up(errors)) ** 2 > least)

    are_alike = add_up_alike(np.where(x == 0, 0, np.exp(1j * TURNS * np.log(np.abs(x)))))
    halvings = np.arange(int(np.max(terms, initial=0)).bit_length())
    for grid in np.unique(np.unique(coarsest[coarsest > 0])[:, None] / 2.0**halvings):
        are_alike |= (grid <= coarsest) & (coarsest <= grid * terms) & add_up_alike(_off_the_grid(x, grid))
    return are_alike
