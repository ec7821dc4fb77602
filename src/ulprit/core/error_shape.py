"""Telling precision from faults by how errors are distributed. Rounding is even and rough."""

from __future__ import annotations

import numpy as np

from ulprit.core.comparison import Measure
from ulprit.core.formats import BFLOAT16, widen

ENOUGH_ELEMENTS = 16  # fewer have no shape to speak of
# Among a billion normal errors the largest is about 5 times the upper quartile; the rest is room for
# allowances that fit some elements more tightly than others.
EVEN_SPREAD = 25
# Neighbours' errors differ by 1.4 times their size under rounding to nearest, and 0.7 under truncation.
SMOOTH = 0.25


def stands_out(measure: Measure) -> bool:
    """Whether a few elements use far more of their allowance than the rest: a row, a tile, a tail."""
    ratios = measure.ratio[np.isfinite(measure.allowance) & (measure.expected != 0)]
    return ratios.size >= ENOUGH_ELEMENTS and bool(ratios.max() > EVEN_SPREAD * np.quantile(ratios, 0.75))


def is_systematic(measure: Measure) -> bool:
    """Whether the relative error is a smooth function of the value, as under a wrong factor or formula."""
    usable = np.isfinite(measure.expected) & np.isfinite(measure.error) & (measure.expected != 0)
    expected, got = widen(measure.expected[usable]), widen(measure.got[usable])
    # One sample from each step of the coarsest format, or neighbours would share the same rounding.
    step = BFLOAT16.ulp(expected.real)
    _, samples = np.unique(np.floor(expected.real / step) * step, return_index=True)
    if samples.size < ENOUGH_ELEMENTS:
        return False
    relative = got[samples] / expected[samples] - 1
    return bool(np.median(np.abs(np.diff(relative))) < SMOOTH * np.median(np.abs(relative)))
