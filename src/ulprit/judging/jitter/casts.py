"""Code that casts to a narrow format is judged as a kernel of that format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.verdict import Outcome, narrowest
from ulprit.judging.jitter.wide_results import in_doubt
from ulprit.judging.ladder import narrow_steps
from ulprit.judging.problems import because
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.numerics.formats import BFLOAT16, NARROW_DTYPES, Array, DType, Format, is_float, widen
from ulprit.numerics.noise import Evaluation, Model, Noise
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

REPRODUCED = 0.9  # chosen: of the inexact elements: the rounding of wider steps takes a few across a tie

Judge = Callable[[Sequence[Output], CodeUnderTest, "DType | None"], Outcome]  # with the inputs rounded to that dtype


def as_a_cast(
    outcome: Outcome, outputs: Sequence[Output], evaluate: Evaluation, code: CodeUnderTest, judge: Judge
) -> Outcome:
    """For an outcome that is no pass. Results that have only a narrow format's bits get that format's verdict.

    The cast of the inputs is made here too, since no band of first order holds where a steep function follows it.
    """
    own, given = narrowest([each.value for each in outputs]), narrowest(code.inputs)
    if own is None or given is None or given == BFLOAT16 or (found := _beside(outputs, evaluate)) is None:
        return outcome
    got, true = found
    if np.any(~np.isfinite(got) & (np.abs(true) < own.largest / 2)):  # a cast may be their cause, and is no excuse
        return outcome
    formats = (each for each in NARROW_DTYPES if each.bits < given.bits and each.bits <= own.bits)
    narrow = next((each for each in formats if each == own or _has_only_its_bits(each, got, true, code)), None)
    if narrow is None:
        return outcome
    dtype, code = NARROW_DTYPES[narrow], replace(code, floor=narrow, nudge=None)
    cast = [replace(each, value=_cast(each.value, dtype)) for each in outputs]
    if narrow != own and not judge(cast, code, None).judgement.problems:
        is_reproduced = _is_reproduced(narrow, got, true)
        return outcome if outcome.has_a_direction else _imprecise(outcome, narrow, given, "result is", is_reproduced)
    other = judge(cast, code, dtype)
    if not other.judgement.problems:
        if narrow.holds(got).all():
            return _imprecise(outcome, narrow, given, "inputs and result are", is_reproduced=False)
        other = in_doubt(outcome)  # a wider result beside the narrow ones shows no cast
    is_open = outcome.judgement.verdict is Verdict.BUG and other.judgement.verdict is Verdict.UNCHECKED
    return replace(other, is_suspect=True) if is_open else outcome


def _beside(outputs: Sequence[Output], evaluate: Evaluation) -> tuple[Array, Array] | None:
    """All real results in one array, and the true ones in another."""
    with suppress(NoJudgement), np.errstate(all="ignore"):
        pairs = zip((each.value for each in outputs), evaluate(Noise(Model(), 0)), strict=False)
        floats = [(got, true) for got, true in pairs if got is not None and true is not None and is_float(got)]
        if floats and all(_is_real(got) and got.shape == true.shape for got, true in floats):
            got, true = (np.concatenate([widen(each).ravel() for each in side]) for side in zip(*floats, strict=True))
            return got, true
    return None


def _has_only_its_bits(narrow: Format, got: Array, true: Array, code: CodeUnderTest) -> bool:
    """Counts, a few simple fractions and a quantiser's levels fit the format without any cast."""
    differs = np.isfinite(got) & (got != true)
    if not narrow.holds(got).all() or 2 * np.count_nonzero(narrow.holds(true[differs])) >= np.count_nonzero(differs):
        return False
    fractions = np.unique(got[differs & (got != np.rint(got))])
    return fractions.size >= ENOUGH_ELEMENTS or narrow_steps(narrow) in code.shortcuts


def _is_reproduced(narrow: Format, got: Array, true: Array) -> bool:
    """Cancellation rounds to one grid, which may be the format's for most values. A cast's grid follows the value."""
    differs = np.isfinite(got) & np.isfinite(true) & (got != true)
    is_same = _cast(true[differs], NARROW_DTYPES[narrow]) == got[differs]
    _, grids, counts = np.unique(narrow.ulp(true[differs]), return_inverse=True, return_counts=True)
    elsewhere = is_same[grids != counts.argmax()] if counts.size else is_same
    return bool(elsewhere.size >= ENOUGH_ELEMENTS and min(is_same.mean(), elsewhere.mean()) >= REPRODUCED)


def _cast(values: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return values.astype(dtype) if _is_real(values) else values


def _is_real(values: Any) -> bool:
    return is_float(values) and not np.iscomplexobj(values)


def _imprecise(outcome: Outcome, narrow: Format, given: Format, what: str, is_reproduced: bool) -> Outcome:
    lost, example = given.bits - narrow.bits, outcome.judgement.problems[0].example
    summary = f"loses {lost} or more of {given.name}'s {given.bits} bits"
    summary += f"{because(not is_reproduced)} its {what} rounded to {narrow.name}"
    problem = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, example, [], Cause.INTERMEDIATES, lost)
    return Outcome(Judgement.of(problem), shortcuts=[narrow_steps(narrow)])


def rounded_to(dtype: DType, values: Array) -> Array:
    """Real values that have been in that dtype, and are back in their own."""
    return np.asarray(_cast(values, dtype), values.dtype)
