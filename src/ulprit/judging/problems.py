"""A measure that does not fit, in words."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import usual_size
from ulprit.numerics.formats import Format, widen
from ulprit.verdicts import Cause, Kind, Problem, Verdict

NARROW = frozenset({Cause.OPERANDS, Cause.INTERMEDIATES, Cause.ACCUMULATOR})  # the causes that are a narrow format


def wrong_result(suspect: Measure, proof: str) -> Problem:
    kind, summary = Kind.WRONG_RESULT, misfit(suspect)
    if not suspect.is_property:
        got, expected = widen(suspect.got)[suspect.wrong], widen(suspect.expected)[suspect.wrong]
        before = suspect.before
        is_untouched = before is not None and not distance(got, widen(before)[suspect.wrong]).any()
        if not np.any(np.isfinite(got) & np.isfinite(expected)) and not (is_untouched and np.isnan(got).all()):
            kind, summary = Kind.NON_FINITE, f"NaN or infinity is misplaced: {summary}"
        elif is_untouched:
            kind, summary = Kind.UNWRITTEN_OUTPUT, f"{summary}: they still hold their old values"
    return Problem(Verdict.BUG, kind, summary, suspect.example(), [proof], measure=suspect)


def imprecise(cause: Cause, description: str, suspect: Measure, storage: Format, lost: int | None = None) -> Problem:
    lost = _bits_lost(suspect, storage.bits, cause in NARROW) if lost is None else lost
    summary = f"loses about {lost} of {storage.name}'s {storage.bits} bits because {description}"
    is_unstable = cause in (Cause.FORMULA, Cause.OVERFLOW, Cause.LONG_SUM)
    kind = Kind.UNSTABLE_ALGORITHM if is_unstable else Kind.REDUCED_PRECISION
    return Problem(Verdict.IMPRECISE, kind, summary, suspect.example(), [], cause, lost, measure=suspect)


def as_a_guess(problem: Problem) -> Problem:
    """For a shortcut that fits the errors, but has not reproduced them."""
    return replace(problem, summary=problem.summary.replace(" because ", ", probably because ", 1))


def misfit(measure: Measure) -> str:
    wrong, size = measure.wrong_count, math.prod(measure.shape)
    at_least = "at least " * (measure.frame is not None and not measure.frame.is_counted)
    if measure.is_property:
        return f"the result fails the test of {measure.name}"
    if size == 1:
        return f"{measure.name} is wrong"
    return f"{at_least}{wrong:,} of {size:,} elements of {measure.name} {'is' if wrong == 1 else 'are'} wrong"


def _bits_lost(measure: Measure, bits: int, is_everywhere: bool) -> int:
    """The largest error in ULPs, as a power of two.

    Elements that cancel count at the wrong ones' typical size, or at their array's where the cause touches all of it.
    """
    chosen = measure.wrong if measure.wrong.any() else measure.ratio == measure.ratio.max()
    sizes = np.abs(widen(measure.expected[chosen]))
    least = max(np.median(sizes), usual_size(measure) if is_everywhere else 0.0)
    relative = np.max(measure.error[chosen] / np.maximum(sizes, least))
    return max(1, round(math.log2(relative) + bits)) if 0 < relative < 1 else bits
