"""One result against its reference, and what a failing test says about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ulprit.containment.failures import describe_failure, failure_of
from ulprit.diagnosis.first_look import looked_at
from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.arrays import NUMPY, Flat, converted, flattened, framework_of, stated, to_host
from ulprit.frontends.upstream import Upstream
from ulprit.judging.jitter.casts import rounded_to
from ulprit.judging.jitter.fit import Nudge
from ulprit.judging.jitter.verdict import Outcome, narrowest
from ulprit.judging.kernel import Definition, judge_kernel
from ulprit.judging.ladder import Shortcut
from ulprit.numerics.formats import FLOAT64, Array, DType
from ulprit.report import details
from ulprit.report.findings import Finding
from ulprit.report.ledger import Ledger
from ulprit.report.recording import record
from ulprit.report.source_lines import calling_line
from ulprit.report.text import printable
from ulprit.rules.call import Output, described, named_outputs
from ulprit.verdicts import Judgement, Verdict

WEAK = "these inputs are too weak to tell the reference from zeros: an all-zero result would pass too"


def require_function(name: str, function: object) -> None:
    if not callable(function):
        raise UsageError(f"{name} must be a function that computes from args, not a {type(function).__name__}")


def as_arguments(args: Any) -> list[Any]:
    if isinstance(args, list | tuple):
        return list(args)
    if framework_of(args) is None:
        raise UsageError(f"args must be the tuple of the reference's inputs, not a {type(args).__name__}")
    return [args]


def named(results: Sequence[Array]) -> list[Output]:
    if any(each.dtype.kind in "OUS" for each in results):
        raise UsageError("only arrays and numbers can be judged, alone or in tuples, lists and dicts")
    return named_outputs(results)


def inputs_of(args: Sequence[Any]) -> list[Array]:
    return [to_host(each) for each in flattened(args) if framework_of(each)]


def judged(
    outputs: Sequence[Output],
    function: Flat,
    args: Sequence[Any],
    upstream: Upstream | None = None,
    actual: Any = None,
    nudge: Nudge | None = None,
    weights: Sequence[Any] = (),
    shortcuts: Sequence[Shortcut] = (),
    strict_from: float = 0,
) -> Outcome:
    """Raises only what the reference raises on these arguments, and `UsageError`.

    `actual` holds the outputs as the kernel gave them, where the arguments may not tell its framework and device.
    """
    raised: list[Exception] = []

    def noting(*own: Any) -> list[Any]:
        try:
            return function(*own)
        except Exception as error:
            raised.append(error)
            raise

    def restated(dtype: DType) -> Definition:
        return stated(function, converted(list(args), change=partial(rounded_to, dtype)), upstream, weights)

    reference = None
    try:
        reference = stated(noting, args, upstream, weights)
        inputs = inputs_of(args)
        floor = narrowest([*inputs, *(each.value for each in outputs)]) or FLOAT64  # None would mean a compiler
        own = next(filter(None, map(framework_of, flattened([actual, args]))), NUMPY)
        code = replace(
            own.code,
            floor=floor,
            may_cut=_is_off_the_cpu([actual, args]),
            nudge=nudge,
            inputs=inputs,
            shortcuts=shortcuts,
        )
        return judge_kernel(outputs, reference, restated, code, strict_from)
    except UsageError:
        raise
    except Exception as error:
        if reference is None and error in raised and not isinstance(error, NoJudgement):
            raise
        return Outcome(failure_of(error))


def _is_off_the_cpu(value: Any) -> bool:
    devices = (own.device(each) for each in flattened(value) if (own := framework_of(each)))
    return any("cpu" not in each.lower() for each in devices)


def complaint(actual: Any, reference: Any, args: Any) -> tuple[Verdict, str]:
    require_function("reference", reference)
    args = as_arguments(args)
    try:
        outputs = named([to_host(each) for each in flattened(actual)])
    except UsageError:
        raise
    except Exception as error:
        outcome = Outcome(failure_of(error))
    else:
        if not outputs:
            raise UsageError("actual holds no array")
        outcome = judged(outputs, lambda *own: flattened(reference(*own)), args, actual=actual)
    try:
        lines = _in_full(outcome.judgement, args)
    except Exception as error:  # the verdict stands without its details
        problems = outcome.judgement.problems
        lines = [f"{each.verdict} ({each.kind}): {each.summary}" for each in problems]
        lines += [f"  there are no details: {describe_failure(error)}"] * bool(problems)
    return outcome.judgement.verdict, "\n".join(map(printable, [WEAK] * outcome.is_weak + lines))


def _in_full(judgement: Judgement, args: Sequence[Any]) -> list[str]:
    ledger, lines = Ledger(), []
    record(ledger, ("", "", calling_line(Path.cwd())), judgement, looked_at, inputs=described(inputs_of(args)))
    for finding in ledger.entries.values():
        if isinstance(finding, Finding):
            lines.append(f"{finding.verdict} ({finding.kind}): {finding.summary}")
            lines += [f"  {label:<10} {text}" for label, text in details.of_the_call(finding) if label != "calls"]
    return lines
