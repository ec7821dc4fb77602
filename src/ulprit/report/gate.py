"""From a report to an exit code."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from ulprit.errors import UsageError
from ulprit.report.model import Report
from ulprit.verdicts import Verdict


class ExitCode(IntEnum):
    CLEAN = 0
    BUG = 1
    UNUSABLE = 2
    PROGRAM_FAILED = 3


@dataclass(frozen=True)
class Gate:
    strict: bool = False
    min_coverage: float = 0

    def __post_init__(self) -> None:
        if not 0 <= self.min_coverage <= 100:
            raise UsageError(f"--min-coverage takes a percentage from 0 to 100, not {self.min_coverage:g}.")

    def exit_code(self, report: Report) -> ExitCode:
        failing = (Verdict.BUG, Verdict.IMPRECISE) if self.strict else (Verdict.BUG,)
        if any(finding.verdict in failing and not finding.ignored for finding in report.findings):
            return ExitCode.BUG
        if report.program is not None and report.program.failed:
            return ExitCode.PROGRAM_FAILED
        if any(not each.ignored for each in report.own_failures) or report.answer.is_answered is False:
            return ExitCode.UNUSABLE
        answer, coverage = report.answer, report.coverage
        if answer.divergences is not None or (answer.headline and answer.search is None and not coverage.calls):
            return ExitCode.CLEAN  # a description
        is_judged = coverage.checked or report.verdict is not Verdict.UNCHECKED
        return ExitCode.CLEAN if is_judged and not self.lacks_coverage(report) else ExitCode.UNUSABLE

    def lacks_coverage(self, report: Report) -> bool:
        return report.coverage.percent < self.min_coverage
