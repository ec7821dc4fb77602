"""A hand-written kernel's results against a reference, whose casts and subgradients it need not follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ulprit.judging.jitter.casts import as_a_cast
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.kinks import with_subgradients
from ulprit.judging.jitter.liberties import with_liberties
from ulprit.judging.jitter.verdict import Outcome, judge_function, narrowest
from ulprit.judging.jitter.wide_results import in_their_own_format
from ulprit.numerics.formats import DType, format_of
from ulprit.numerics.noise import Evaluation
from ulprit.rules.call import Output
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict


@dataclass(frozen=True)
class Definition:
    """A reference on given arguments. `dtypes` are those in which it returns its results, where that is known."""

    evaluate: Evaluation
    dtypes: Sequence[Any] = ()


def judge_kernel(
    outputs: Sequence[Output],
    reference: Definition,
    restated: Callable[[DType], Definition],
    code: CodeUnderTest,
    strict_from: float,
) -> Outcome:
    """`restated` gives the reference on inputs that are rounded to a dtype."""

    def judged_again(results: Sequence[Output], own: CodeUnderTest, dtype: DType | None) -> Outcome:
        return _judged(reference if dtype is None else restated(dtype), results, own)

    outcome = in_their_own_format(outputs, code, partial(_judged, reference), strict_from)
    if outcome.judgement.problems:
        return as_a_cast(outcome, outputs, reference.evaluate, code, judged_again)
    return _with_its_dtypes(outcome, outputs, reference, code)


def _judged(reference: Definition, outputs: Sequence[Output], code: CodeUnderTest) -> Outcome:
    def in_a_band(evaluate: Evaluation) -> Outcome:
        judge = partial(judge_function, evaluate=evaluate, code=code)
        gradients = sum(each.is_gradient for each in outputs)
        return with_subgradients(outputs, gradients, evaluate, judge) if gradients else judge(outputs)

    if isinstance(own := reference.evaluate, Jitter):
        return with_liberties(own.graph, own.inputs, outputs, code, in_a_band)
    return in_a_band(own)  # NumPy code has no graph


def _with_its_dtypes(passed: Outcome, outputs: Sequence[Output], reference: Definition, code: CodeUnderTest) -> Outcome:
    for output, dtype in zip(outputs, reference.dtypes, strict=False):
        own, given, expected = narrowest([output.value]), narrowest(code.inputs), format_of(dtype)
        if own and given and expected and own.bits < min(given.bits, expected.bits):
            summary = f"{output.name} is {own.name}, where the reference and its inputs are more precise"
            problem = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, cause=Cause.INTERMEDIATES)
            return Outcome(Judgement.of(problem))
    return passed
