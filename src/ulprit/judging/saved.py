"""A result from a file against its op. No question can be put to the device that made it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulprit.judging import ladder
from ulprit.judging.bounds import flushing
from ulprit.judging.bounds.blockwise import SAMPLED_WORK, Blockwise, Limits
from ulprit.judging.bounds.workers import MOST_CORES
from ulprit.judging.jitter.runs import Rounding, rounded
from ulprit.judging.judge import Judge
from ulprit.judging.problems import imprecise
from ulprit.numerics.arithmetic import Arithmetic
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, NARROW_DTYPES, TF32, Array, Format, is_float, widen
from ulprit.rules.call import Call
from ulprit.rules.rule import Rule
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

BESIDE_A_FLUSH = "it errs by more than rounding, but shows no bug if its subnormal inputs were flushed to zero"


@np.errstate(all="ignore")
def judge_saved(call: Call, rule: Rule, doubt: Callable[[], str | None]) -> Judgement:
    """A sample finds most faults, which spares a large result a second pass for its error map."""
    limits = Limits(cores=min(os.cpu_count() or 1, MOST_CORES))
    sample = replace(limits, work=8 * SAMPLED_WORK)
    judgement, found_in = Judge().of_call(call, rule, sample), sample
    if judgement.is_sample and judgement.verdict is not Verdict.BUG:
        judgement, found_in = Judge().of_call(call, rule, limits), limits
    if judgement.verdict is Verdict.BUG and (reason := doubt()) is not None:
        return Judgement.unchecked(Kind.INCONCLUSIVE, reason)
    if judgement.verdict is Verdict.BUG and call.storage == FLOAT16:
        # The shape of the errors proves nothing against a reference that had other inputs.
        for flushed in flushing.likelier_inputs(call, rule, found_in):
            if Judge().of_call(flushed, rule, limits).verdict is not Verdict.BUG:
                example = judgement.problems[0].example
                return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, BESIDE_A_FLUSH, example))
    if any(each.cause is Cause.ACCUMULATOR for each in judgement.problems):
        judgement = _in_its_own_format(call, rule, limits, judgement)
    measure = next((each.measure for each in judgement.problems if each.measure), None)
    if measure is None or call.storage != FLOAT32 or not (rule.witness and rule.witness.matrix_unit):
        return judgement
    for cut, rounding in itertools.product((TF32, BFLOAT16), Rounding):
        # Only the very same roundings leave a difference that float32 explains.
        if _is_plausible(measure, cut):
            trial = replace(call, args=(*(_cut(each, cut, rounding) for each in call.args[:2]), *call.args[2:]))
            if not any(
                Blockwise(trial, rule, each).under(Arithmetic.sound(FLOAT32)).misfits for each in (sample, limits)
            ):
                named = replace(cut, name="TF32 or float16") if cut == TF32 else cut  # those have the same significand
                description = ladder.cut(named).description
                return Judgement.of(imprecise(Cause.OPERANDS, description, measure, FLOAT32, FLOAT32.bits - cut.bits))
    return judgement


def _in_its_own_format(call: Call, rule: Rule, limits: Limits, excused: Judgement) -> Judgement:
    """A result that was widened for saving has a narrow format's bits, whatever its sums were made in.

    So its errors have to show a narrow accumulator as they would if it had been saved as it was.
    """
    results = [widen(np.asarray(each.value)) for each in call.outputs if is_float(each.value)]
    formats = (BFLOAT16, FLOAT16) if call.storage.bits >= FLOAT32.bits else ()
    narrow = next((each for each in formats if all(each.holds(own).all() for own in results)), None)
    if narrow is None:
        return excused
    cast = call.with_arrays(lambda each: each.astype(NARROW_DTYPES[narrow]) if each.dtype.kind == "f" else each)
    if Judge().of_call(cast, rule, limits).verdict not in (Verdict.BUG, Verdict.UNCHECKED):
        return excused
    reason = f"it has only {narrow.name}'s bits, and errs by more than one rounding, as narrow sums or a mistake may"
    return Judgement.unchecked(Kind.INCONCLUSIVE, reason)


def _is_plausible(measure: Measure, cut: Format) -> bool:
    """Cut factors spoil the whole result."""
    if measure.frame is not None and measure.frame.is_counted and measure.frame.wrong < math.prod(measure.shape) / 1000:
        return False
    return bool(np.median(measure.error) > cut.u / 2**10 * np.median(np.abs(measure.expected)))


def _cut(array: Array, cut: Format, rounding: Rounding) -> Array:
    return rounded(array, cut, rounding).astype(np.float32) if array.dtype == np.float32 else array
