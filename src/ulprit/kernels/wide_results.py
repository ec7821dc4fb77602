"""16-bit inputs make 16-bit steps lawful, whose allowance has room for mistakes that a wide result shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulprit.core.call import Output
from ulprit.core.error_shape import ENOUGH_ELEMENTS, is_one_share
from ulprit.core.formats import FLOAT32, Array, Format, is_float
from ulprit.fused.fit import Code
from ulprit.fused.judge import Outcome, narrowest
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

Judge = Callable[[Sequence[Output], Code], Outcome]
DOUBT = (
    "it errs by more than its dtype's rounding. Steps in its inputs' 16 bits could be the cause, and so could a "
    "mistake. Give it those inputs in float32, or write its casts into the reference"
)


def in_their_own_format(outputs: Sequence[Output], code: Code, judge: Judge) -> Outcome:
    """Wide results are also judged as if all inputs were wide. That can withhold a pass, and never accuses.

    A scalar that is rounded to 16 bits errs just as a mistake does, so no direction is proof here.
    """
    is_wide = [_is_wide(each.value) for each in outputs]
    if code.floor is None or code.floor.bits >= FLOAT32.bits or not any(is_wide):
        return judge(outputs, code)
    chosen = [each if wide else Output(each.name, None) for each, wide in zip(outputs, is_wide, strict=True)]
    strict = judge(chosen, replace(code, floor=FLOAT32))
    if not strict.judgement.problems and all(is_wide):
        return strict
    outcome = judge(outputs, code)
    if not strict.judgement.problems or outcome.judgement.verdict is Verdict.BUG:
        return outcome
    problem, has_a_wide_input = strict.judgement.problems[0], any(_is_wide(x) and x.size > 1 for x in code.inputs)
    is_slight = _is_one_rounding(problem, code.floor)
    if strict.judgement.verdict is Verdict.BUG:
        is_open = has_a_wide_input or not is_slight
    else:  # the errors could be a narrow format's. Beside a 16-bit result, a wide input says nothing of the steps
        has_no_shape = all(each.value is None or each.value.size < ENOUGH_ELEMENTS for each in chosen)
        is_alone = all(_is_wide(each.value) for each in outputs if is_float(each.value))
        is_open = strict.is_suspect and ((is_alone and has_a_wide_input) or (has_no_shape and not is_slight))
    doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, DOUBT, problem.example)
    return Outcome(Judgement.of(doubt), is_suspect=True) if is_open else outcome


def _is_wide(array: Array | None) -> bool:
    return (own := narrowest([array])) is not None and own.bits >= FLOAT32.bits


def _is_one_rounding(problem: Problem, narrow: Format) -> bool:
    """Whether all elements are off by one share, of at most u, as under a rounded scalar. A few need not agree."""
    if (measure := problem.measure) is None:
        return False
    is_small = not np.any(measure.wrong & ~(measure.error <= narrow.u * np.abs(measure.expected)))
    return is_small and (measure.got.size < ENOUGH_ELEMENTS or is_one_share(measure))
