"""16-bit inputs make 16-bit steps lawful, whose allowance has room for mistakes that a wide result shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ulprit.core.call import Output
from ulprit.core.error_shape import ENOUGH_ELEMENTS
from ulprit.core.formats import BFLOAT16, FLOAT32, Array, is_float
from ulprit.fused.fit import Code
from ulprit.fused.judge import Outcome, narrowest
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

Judge = Callable[[Sequence[Output], Code], Outcome]


def in_their_own_format(outputs: Sequence[Output], code: Code, judge: Judge) -> Outcome:
    """Wide results are also judged as if all inputs were wide. Errors that could be 16-bit roundings still pass,
    unless they are too few to have a shape, or a wide input suggests wide steps and nothing shows narrow ones.

    Beside a 16-bit result, such as an activation beside its weight's gradient, only a mistake's direction counts.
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
    if strict.has_a_direction:
        return strict
    if any(is_float(each.value) and not _is_wide(each.value) for each in outputs):
        return outcome
    problem = strict.judgement.problems[0]
    if strict.judgement.verdict is Verdict.BUG:
        return strict if problem.measure and code.persists(problem.measure.name, 8 * BFLOAT16.u) else _in_doubt(problem)
    has_no_shape = all(each.value is None or each.value.size < ENOUGH_ELEMENTS for each in chosen)
    is_open = has_no_shape or any(_is_wide(each) and each.size > 1 for each in code.inputs)
    return _in_doubt(problem) if strict.is_suspect and is_open else outcome


def _is_wide(array: Array | None) -> bool:
    return (own := narrowest([array])) is not None and own.bits >= FLOAT32.bits


def _in_doubt(problem: Problem) -> Outcome:
    reason = (
        "it errs by more than its dtype's rounding. Steps in its inputs' 16 bits could be the cause, and so could a "
        "mistake. If the kernel has such steps, write them into the reference"
    )
    return Outcome(
        Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, problem.example)), is_suspect=True
    )
