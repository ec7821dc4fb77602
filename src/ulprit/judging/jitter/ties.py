"""Ties among many equal values, which have more winners than a band has runs."""

from __future__ import annotations

import math

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.runs import Ranked
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.error_shape import usual_size
from ulprit.numerics.formats import Array, format_of, widen

BY_THE_RANKING = 2.0**-28  # `Ranked` itself moves values by less, in up to 2²⁴ elements


def may_have_other_winners(band: Band, comparison: Comparison) -> bool:
    """Whether ties change an inexact result that is no gradient, and misfits are at most twice as many and large.

    The changes are those of letting the first and the last of equal values win. A tie that only moves a gradient, as
    a maximum's does, is a kink, where the shares have to add up.
    """
    if not band.has_edges:
        return False
    try:
        runs = [[each.copy() for each in band.run(Ranked(band.model, way))] for way in (1, -1)]
    except NoJudgement:
        return False

    def changes(measure: Measure) -> Array:
        gaps = np.maximum(*(distance(each[band.position_of(measure)], measure.expected) for each in runs))
        own = format_of(measure.got.dtype)
        least = np.maximum(own.ulp(measure.expected), BY_THE_RANKING * usual_size(measure)) if own else 0
        return np.asarray(gaps[gaps > least])

    def is_within(measure: Measure) -> bool:
        own, errors = changes(measure), measure.error[measure.wrong]
        return bool(errors.size <= 2 * own.size and errors.max(initial=0) <= 2 * own.max(initial=0))

    results = (each for each in comparison.measures if not band.is_gradient(each) and each.error.any())
    return any(changes(each).size for each in results) and all(map(is_within, comparison.measures))


def is_rearranged(measure: Measure) -> bool:
    """Whether it misfits, but has the true values in other places. Then no tie has two winners, nor none."""
    got, true, own = np.sort(widen(measure.got), None), np.sort(measure.expected, None), format_of(measure.got.dtype)
    share = math.sqrt(own.u) if own else 0.0
    return bool(measure.wrong.any() and np.allclose(got, true, share, share * usual_size(measure)))
