"""A measure that does not fit, in words."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Measure, measure
from ulprit.numerics.error_shape import usual_size
from ulprit.numerics.formats import FLOAT32, Array, Format, widen
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

UNSUSPICIOUS = Judgement(Verdict.ROUNDING)  # of a screened call, which the report tells from a judged one
OF_THE_KERNEL = {Cause.OPERANDS, Cause.ACCUMULATOR, Cause.STORAGE}  # every call takes these, whatever its values
NARROW = frozenset({Cause.OPERANDS, Cause.INTERMEDIATES, Cause.ACCUMULATOR})  # the causes that are a narrow format


def presumed_after(judged: Judgement) -> Judgement:
    """Of later calls that raise no suspicion. They are no better checked, and take the same shortcuts of the kernel."""
    are_shared = judged.verdict is Verdict.UNCHECKED or {each.cause for each in judged.problems} <= OF_THE_KERNEL
    problems = [replace(each, measure=None) for each in judged.problems if are_shared]
    return Judgement.of(*problems) if problems else UNSUSPICIOUS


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


def imprecise(
    cause: Cause, description: str, suspect: Measure, storage: Format, lost: int | None = None, is_a_guess: bool = False
) -> Problem:
    """It is a guess where the shortcut fits the errors, but has not reproduced them."""
    lost = _bits_lost(suspect, storage.bits, cause in NARROW) if lost is None else lost
    summary = f"loses about {lost} of {storage.name}'s {storage.bits} bits{because(is_a_guess)} {description}"
    is_unstable = cause in (Cause.FORMULA, Cause.OVERFLOW, Cause.LONG_SUM)
    kind = Kind.UNSTABLE_ALGORITHM if is_unstable else Kind.REDUCED_PRECISION
    return Problem(Verdict.IMPRECISE, kind, summary, suspect.example(), [], cause, lost, measure=suspect)


def because(is_a_guess: bool) -> str:
    return ", probably because" if is_a_guess else " because"


def exactly(got: Array, expected: Array) -> Measure:
    with Arithmetic.sound(FLOAT32).applied():
        return measure("the result", got, expected)


def without_rounding(found: Measure, proof: str) -> Judgement:
    """For a result that has to be exact. `proof` says why."""
    return Judgement.of(wrong_result(found, proof)) if found.wrong.any() else Judgement(Verdict.EXACT)


def misfit(found: Measure) -> str:
    wrong, size = found.wrong_count, math.prod(found.shape)
    at_least = "at least " * (found.frame is not None and not found.frame.is_counted)
    if found.is_property:
        return f"the result fails the test of {found.name}"
    if size == 1:
        return f"{found.name} is wrong"
    return f"{at_least}{wrong:,} of {size:,} elements of {found.name} {'is' if wrong == 1 else 'are'} wrong"


def _bits_lost(found: Measure, bits: int, is_everywhere: bool) -> int:
    """The largest error in ULPs, as a power of two.

    Elements that cancel count at the wrong ones' typical size, or at their array's where the cause touches all of it.
    """
    chosen = found.wrong if found.wrong.any() else found.ratio == found.ratio.max()
    sizes = np.abs(widen(found.expected[chosen]))
    least = max(np.median(sizes), usual_size(found) if is_everywhere else 0.0)
    relative = np.max(found.error[chosen] / np.maximum(sizes, least))
    return max(1, round(math.log2(relative) + bits)) if 0 < relative < 1 else bits
