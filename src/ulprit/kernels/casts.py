"""Code that casts to a narrow format is judged as a kernel of that format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.core.call import Output
from ulprit.core.error_shape import ENOUGH_ELEMENTS
from ulprit.core.formats import NARROW_DTYPES, Array, DType, Format, is_float, widen
from ulprit.fused.fit import Code
from ulprit.fused.judge import Outcome, narrowest
from ulprit.fused.shortcuts import narrow_steps
from ulprit.kernels.frameworks import framework_of, to_host
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

Judge = Callable[[Sequence[Output], Sequence[Any], Code], Outcome]


def as_a_cast(outcome: Outcome, outputs: Sequence[Output], args: Sequence[Any], code: Code, judge: Judge) -> Outcome:
    """For an outcome that is no pass. Results that have only a narrow format's bits get that format's verdict.

    The cast of the inputs is made here too, since no band of first order holds where a steep function follows it.
    """
    own, given = narrowest([each.value for each in outputs]), narrowest(code.inputs)
    results = [each.value for each in outputs if each.value is not None and is_float(each.value)]
    if own is None or given is None or any(map(np.iscomplexobj, results)):
        return outcome
    formats = (each for each in NARROW_DTYPES if each.bits < given.bits)
    narrow = next((each for each in formats if each == own or _has_only_its_bits(each, own, results, code)), None)
    if narrow is None:
        return outcome
    dtype, code = NARROW_DTYPES[narrow], replace(code, floor=narrow, nudge=None)
    cast = [Output(each.name, _cast(each.value, dtype)) for each in outputs]
    if narrow != own and not judge(cast, args, code).judgement.problems:
        return outcome if outcome.has_a_direction else _imprecise(outcome, narrow, given, "result is")
    found = judge(cast, _rounded(args, dtype), code)
    if not found.judgement.problems:
        return _imprecise(outcome, narrow, given, "inputs and result are")
    is_open = outcome.judgement.verdict is Verdict.BUG and found.judgement.verdict is Verdict.UNCHECKED
    return replace(found, is_suspect=True) if is_open else outcome


def _has_only_its_bits(narrow: Format, own: Format, results: list[Array], code: Code) -> bool:
    """Counts, and a few simple fractions, fit any format. An infinity may be an overflow, which nothing excuses."""
    values = np.concatenate([widen(each).ravel() for each in results])
    if narrow.bits >= own.bits or not np.all(narrow.holds(values) & (values != np.inf)):
        return False
    fractions = np.unique(values[np.isfinite(values) & (values != np.rint(values))])
    return fractions.size >= ENOUGH_ELEMENTS or narrow_steps(narrow) in code.shortcuts


def _cast(values: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return values.astype(dtype) if _is_real(values) else values


def _is_real(values: Any) -> bool:
    return is_float(values) and not np.iscomplexobj(values)


def _rounded(value: Any, dtype: DType) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item, dtype) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_rounded(item, dtype) for item in value)
    if (framework := framework_of(value)) is None or not _is_real(values := to_host(value)):
        return value
    with framework.unwatched():
        return framework.new(_cast(values, dtype).astype(values.dtype), value)


def _imprecise(outcome: Outcome, narrow: Format, given: Format, what: str) -> Outcome:
    lost, example = given.bits - narrow.bits, outcome.judgement.problems[0].example
    summary = f"loses {lost} or more of {given.name}'s {given.bits} bits because its {what} rounded to {narrow.name}"
    problem = Problem(Verdict.IMPRECISE, Kind.REDUCED_PRECISION, summary, example, [], Cause.INTERMEDIATES, lost)
    return Outcome(Judgement.of(problem), shortcuts=[narrow_steps(narrow)])
