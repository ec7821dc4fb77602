"""Rules for whole families of ops, each of which is told by a plain NumPy function.

They serve the ops that only one framework has, like XLA's gather or NumPy's `tensordot`: the function says which
elements meet, and the family says what rounding may do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, floating, rounded
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.sums import accumulate, accumulation_error, contract
from ulprit.rules.call import map_arrays
from ulprit.rules.rule import Rule, Witness


def in_float64(value: Any) -> Any:
    """Floating-point arrays in float64 or complex128. Integers keep their type, and so wrap where they should."""
    return map_arrays(lambda array: widen(array) if is_float(array) else array, value)


def _exact(*args: Array, function: Callable[..., Any]) -> Any:
    return function(*in_float64(args))


def _moved(*args: Array, function: Callable[..., Any]) -> Any:
    return _exact(*args, function=function)


def _summed(x: Array, *others: Array, function: Callable[..., Any]) -> Ball:
    """The other arguments only say where the terms go."""
    return accumulate(lambda terms: function(terms, *others), x, np.abs(function(np.ones(np.shape(x)), *others)))


def _added(x: Array, places: Array, terms: Array, *, function: Callable[..., Any]) -> Ball:
    size, shapes = np.size(x), (np.shape(x), np.shape(terms))

    def add_up(both: Array) -> Any:
        return function(both[:size].reshape(shapes[0]), places, both[size:].reshape(shapes[1]))

    both = np.append(*in_float64((x, terms)))
    return accumulate(add_up, both, add_up(np.ones(both.shape)), in_place=True)


def _multiplied(*factors: Array, function: Callable[..., Any], terms: int | None = None) -> Ball:
    balls = list(map(floating, factors))
    count = np.abs(function(*(np.ones(each.shape) for each in balls))) if terms is None else terms
    if len(balls) == 2:
        return contract(function, balls[0], balls[1], count)
    value = np.asarray(function(*(each.value for each in balls)))
    error = accumulation_error(
        count, value, lambda power: function(*(each.magnitude**power for each in balls)), of_products=True
    )
    return rounded(value, error, [])


def _chained(*args: Array, function: Callable[..., Any], terms: int) -> Ball:
    """Radius 2·√n·step·|value| for n factors. Roundings are taken to be independent, and no step to leave the range."""
    value = np.asarray(_exact(*args, function=function))
    return Ball(value).widened(2 * math.sqrt(terms) * arithmetic().step * np.abs(value))


EXACT = Rule(_exact)  # nothing is rounded, as in a comparison or a maximum
MOVED = Rule(_moved)  # every bit stays, even where subnormal numbers are flushed
SUMMED = Rule(_summed, Witness(factors=(0,)))  # each result is a sum of elements
MULTIPLIED = Rule(_multiplied, Witness(factors=(0, 1), matrix_unit=True))  # or of products of two factors' elements
ADDED = Rule(_added, Witness(factors=(2,), addends=(0,)))  # terms are added into an array, one by one
CHAINED = Rule(_chained)  # each result is a product of many factors
MAPS = frozenset({EXACT, MOVED, SUMMED, MULTIPLIED, ADDED, CHAINED})
