"""Whether products are added in blocks, as on a GPU's matrix unit: how many at once, and to how many bits."""

from __future__ import annotations

import itertools

import numpy as np

from ulprit.commands.probe.sums import TERMS, RowSums, first_false, row_sums
from ulprit.numerics.formats import Array, DType
from ulprit.session.device import Device
from ulprit.session.trace.probe import ProbedUnit

LARGE, SMALLEST = 2.0**15, 2.0**-14  # the range of float16's and e5m2's normal numbers, which every format holds
LONGEST_BLOCK = 64  # chosen: twice the longest that is known. Vector lanes lose terms all along the sum


def measure(device: Device, op: str, dtype: DType) -> ProbedUnit:
    """A unit loses a small term beside two large ones that cancel, in whichever order the three come.

    An adder that takes two numbers at a time keeps it in some order. A library may shuffle the terms of a tile, so the
    places that share a block with the first two are searched for.
    """
    sums = row_sums(device, op, dtype)
    places = np.arange(2, TERMS)
    lost = places[_left_of(sums, [(0, 1, int(each)) for each in places], np.array([SMALLEST]))[:, 0] == 0]
    if not lost.size or lost.max() >= LONGEST_BLOCK:
        return ProbedUnit()
    small = LARGE * 0.5 ** np.arange(1, np.log2(LARGE / SMALLEST) + 1)
    kept = _left_of(sums, list(itertools.permutations((0, 1, lost[0]))), small) == small
    bits = {first_false(each) for each in kept}
    return ProbedUnit(lost.size + 2, bits.pop()) if len(bits) == 1 else ProbedUnit()


def _left_of(sums: RowSums, places: list[tuple[int, ...]], small: Array) -> Array:
    """large − large + small, with the three at each of the places."""
    rows = np.zeros((len(places), len(small), TERMS))
    for own, (first, second, third) in zip(rows, places, strict=True):
        own[:, first], own[:, second], own[:, third] = LARGE, -LARGE, small
    return sums(rows.reshape(-1, TERMS), 1).reshape(len(places), -1)
