"""What it means when a trial of a kernel ends in an exception."""

from __future__ import annotations

from collections.abc import Sequence

from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.text import plural
from ulprit.verdicts import Verdict


class KernelError(Exception):
    """Tells what the kernel raised from a failure of ulprit's own."""

    def __init__(self, raised: Exception) -> None:
        super().__init__(raised)
        self.raised = raised


class Unfinished(Report):
    """Of a kernel that the trials which were judged cannot clear, because of those that were not.

    A shortcut that only other inputs show is no answer where the given ones are in doubt.
    """

    def __init__(self, ledger: Ledger, kernel: str, reasons: Sequence[str], is_given_in_doubt: bool) -> None:
        self._answers = (Verdict.BUG,) if is_given_in_doubt else (Verdict.BUG, Verdict.IMPRECISE)
        super().__init__([ledger], KnownFindings())
        if super().verdict not in (Verdict.BUG, Verdict.IMPRECISE) and not self.own_failures:
            passed = plural(self.coverage.checked, "trial")
            ledger.answer.headline = f"no verdict on {kernel}: {passed} passed, and {len(reasons)} not: {reasons[0]}."

    @property
    def verdict(self) -> Verdict:
        reached = super().verdict
        return reached if reached in self._answers else Verdict.UNCHECKED
