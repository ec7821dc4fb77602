"""An op that autocast has no rule for: it narrows the ops inside its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ulprit.numerics.ball import distance
from ulprit.numerics.formats import BFLOAT16, Array, widen
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

# Relative errors. Cancellation before a square root, as in a distance, costs half of the digits.
HALF_OF_16_BITS, NO_DIGIT_LEFT = BFLOAT16.u**0.5, 0.5


def under_autocast(found: Judgement, beside_plain: Iterable[tuple[Array, Array]] | None) -> Judgement:
    """`beside_plain` pairs each result with the right one that it gave without autocast, if it could be run again."""
    measured = [(each.measure.got, each.measure.expected) for each in found.problems if each.measure]
    error = max((_relative_error(*pair) for pair in (measured if beside_plain is None else beside_plain)), default=0.0)
    if not error < NO_DIGIT_LEFT:
        return found
    if error > HALF_OF_16_BITS or beside_plain is None:
        reason = "it is off under autocast, which may have narrowed the ops inside it"
        return Judgement.unchecked(Kind.INCONCLUSIVE, reason)
    example = next((each.example for each in found.problems if each.example), None)
    summary = "autocast narrows the ops inside its kernel; with autocast off, the same call is right"
    return Judgement.of(Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, example, cause=Cause.INTERMEDIATES))


def _relative_error(got: Array, expected: Array) -> float:
    """Over the largest value."""
    if got.shape != expected.shape:
        return math.inf
    size = np.max(np.abs(widen(expected)), where=np.isfinite(expected), initial=0.0)
    error = float(np.max(distance(widen(got), widen(expected)), initial=0.0))
    return error and error / size
