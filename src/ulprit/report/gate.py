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
        if "divergences" in report.facts or ("answer" in report.facts and not report.coverage.calls):  # a description
            return ExitCode.CLEAN
        if report.verdict is Verdict.UNCHECKED or self.lacks_coverage(report):
            return ExitCode.UNUSABLE
        return ExitCode.CLEAN

    def lacks_coverage(self, report: Report) -> bool:
        return report.coverage.percent < self.min_coverage
