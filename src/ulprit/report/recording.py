"""Judgements into a ledger, for what is judged outside of a session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ulprit.containment.failures import describe_failure
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Finding, Where
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.verdicts import Judgement, Problem, Verdict


def record(
    ledger: Ledger,
    origin: tuple[str, str, Where],
    judgement: Judgement,
    diagnose: Callable[[Problem], Diagnosis],
    reference: str = "function",
    method: Method = Method.FULL,
    **details: Any,
) -> None:
    """One call of an op, on a device, from a line. `details` are further fields of its findings."""
    op, device, where = origin

    def finding(problem: Problem) -> Finding:
        try:
            diagnosis = None if problem.verdict is Verdict.UNCHECKED else diagnose(problem)
        except Exception as error:
            diagnosis = Diagnosis(notes=[f"no experiments: they failed: {describe_failure(error)}"])
        return Finding.of(problem, origin, diagnosis=diagnosis, **details)

    for problem in judgement.problems:
        key = origin, problem.verdict, problem.kind, details.get("subject"), problem.is_a_doubt
        ledger.count(key, lambda: finding(problem))  # noqa: B023
    is_checked = judgement.verdict is not Verdict.UNCHECKED
    tally = Tally(op, device, where.file, where.line, judgement.verdict, reference, method if is_checked else None)
    ledger.count(tally, lambda: tally)
    if judgement.verdict in (Verdict.EXACT, Verdict.ROUNDING):
        ledger.note_closeness("ops", op, judgement.closeness if judgement.verdict is Verdict.ROUNDING else 0.0)
