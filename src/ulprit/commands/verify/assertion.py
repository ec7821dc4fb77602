"""One result against its reference, and what a failing test says about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ulprit.commands.verify.declared import called
from ulprit.containment.failures import describe_failure, failure_of
from ulprit.diagnosis.first_look import looked_at
from ulprit.errors import UsageError
from ulprit.frontends.arrays import flattened, framework_of, to_host
from ulprit.frontends.kernels import inputs_of, judged
from ulprit.judging.jitter.verdict import Outcome
from ulprit.numerics.formats import Array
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


def as_keywords(kwargs: Any) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    return dict(kwargs or {})


def named(results: Sequence[Array]) -> list[Output]:
    if any(each.dtype.kind in "OUS" for each in results):
        raise UsageError("only arrays and numbers can be judged, alone or in tuples, lists and dicts")
    return named_outputs(results)


def complaint(actual: Any, reference: Any, args: Any, kwargs: Any = None) -> tuple[Verdict, str]:
    require_function("reference", reference)
    keywords = as_keywords(kwargs)
    args = [*as_arguments(args), *keywords.values()]
    try:
        outputs = named([to_host(each) for each in flattened(actual)])
    except UsageError:
        raise
    except Exception as error:
        outcome = Outcome(failure_of(error))
    else:
        if not outputs:
            raise UsageError("actual holds no array")
        outcome = judged(outputs, lambda *own: flattened(called(reference, own, list(keywords))), args, actual=actual)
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
