"""Judgements into a ledger."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ulprit.containment.failures import describe_failure
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Finding, Where
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.verdicts import Judgement, Problem, Verdict


def count(
    ledger: Ledger,
    tally: Tally,
    judgement: Judgement,
    key: Callable[[Problem], Hashable],
    finding: Callable[[Problem], Finding],
) -> None:
    """One call. Problems with equal keys are folded into one finding."""
    for problem in judgement.problems:  # first, so that no kill leaves a count without its finding
        ledger.count(key(problem), partial(finding, problem))
    ledger.count(tally, lambda: tally)


def closeness(judgement: Judgement) -> float | None:
    """Of a call that passed. Every correctly rounded result comes to a half, which would bury those that are close."""
    return {Verdict.EXACT: 0.0, Verdict.ROUNDING: judgement.closeness}.get(judgement.verdict)


def record(
    ledger: Ledger,
    origin: tuple[str, str, Where],
    judgement: Judgement,
    diagnose: Callable[[Problem], Diagnosis],
    reference: str = "function",
    method: Method = Method.FULL,
    **details: Any,
) -> None:
    """A call that no hook has seen: its op, device and line. `details` are further fields of its findings."""
    op, device, where = origin

    def finding(problem: Problem) -> Finding:
        try:
            diagnosis = None if problem.verdict is Verdict.UNCHECKED else diagnose(problem)
        except Exception as error:
            diagnosis = Diagnosis(notes=[f"no experiments: they failed: {describe_failure(error)}"])
        return Finding.of(problem, origin, diagnosis=diagnosis, **details)

    def key(problem: Problem) -> Hashable:
        return origin, problem.verdict, problem.kind, details.get("subject"), problem.is_a_doubt

    is_checked = judgement.verdict is not Verdict.UNCHECKED
    tally = Tally(op, device, where.file, where.line, judgement.verdict, reference, method if is_checked else None)
    count(ledger, tally, judgement, key, finding)
    if (close := closeness(judgement)) is not None:
        ledger.note_closeness("ops", op, close)
