"""16-bit inputs make 16-bit steps lawful, whose allowance has room for mistakes that a wide result shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.verdict import Outcome, narrowest
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.numerics.formats import FLOAT32, Array, is_float
from ulprit.rules.call import Output
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

Judge = Callable[[Sequence[Output], CodeUnderTest], Outcome]
DOUBT = (
    "it errs by more than its dtype's rounding. 16-bit steps could be the cause, and so could a mistake. "
    "Check it with all inputs and results in float32, or write its casts into the reference"
)


def in_their_own_format(outputs: Sequence[Output], code: CodeUnderTest, judge: Judge, fewest: float) -> Outcome:
    """Wide results with at least `fewest` elements are also judged as if all inputs were wide.

    That can withhold a pass, and never accuses: a scalar that is rounded to 16 bits errs just as a mistake does.
    """
    sizes = {each.name: each.value.size for each in outputs if each.value is not None and _is_wide(each.value)}
    wide = {name for name, size in sizes.items() if size >= fewest}
    if not code.may_be_narrow or not wide:
        return judge(outputs, code)

    def strictly(names: set[str]) -> Outcome:
        chosen = [each if each.name in names else replace(each, value=None) for each in outputs]
        return judge(chosen, replace(code, floor=FLOAT32))

    strict = strictly(wide)
    if not strict.judgement.problems and len(wide) == len(outputs):
        return strict
    outcome = judge(outputs, code)
    if not strict.judgement.problems or outcome.judgement.verdict is Verdict.BUG:
        return outcome
    # A wide input suggests wide steps, unless a 16-bit result stands beside the wide ones.
    is_alone = all(_is_wide(each.value) for each in outputs if is_float(each.value))
    may_be_wide = is_alone and any(_is_wide(each) and each.size > 1 for each in code.inputs)
    if strict.judgement.verdict is Verdict.BUG or (strict.is_suspect and may_be_wide):
        return in_doubt(strict)
    if shapeless := {name for name in wide if sizes[name] < ENOUGH_ELEMENTS}:
        own = strict if shapeless == wide else strictly(shapeless)
        if own.is_suspect or own.judgement.verdict is Verdict.BUG:
            return in_doubt(own)
    return outcome


def in_doubt(misfit: Outcome) -> Outcome:
    doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, DOUBT, misfit.judgement.problems[0].example)
    return Outcome(Judgement.of(doubt), is_suspect=True)


def _is_wide(array: Array | None) -> bool:
    return (own := narrowest([array])) is not None and own.bits >= FLOAT32.bits
