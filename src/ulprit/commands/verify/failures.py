"""What it means when a trial of a kernel ends in an exception."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ulprit.containment import signals
from ulprit.containment.failures import is_out_of_memory
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.report.text import plural
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

# As CUDA, HIP, Level Zero, Metal and OpenCL word them.
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|address|instruction)|misaligned address|launch fail|device-side assert"
    r"|memory (access )?fault|page fault|segmentation fault|access violation|device.lost|hardware exception",
    re.IGNORECASE,
)
# Nobody turns an input down with one of these, as a table of supported sizes does with a KeyError.
_ACCIDENTS = (IndexError, ZeroDivisionError, NameError, AttributeError)


class KernelError(Exception):
    """Tells what the kernel raised from a failure of ulprit's own."""

    def __init__(self, raised: Exception) -> None:
        super().__init__(raised)
        self.raised = raised


def in_brief(error: Exception) -> str:
    """Raises the error again if it is the program's own, such as a timeout."""
    if signals.is_from_a_handler(error):
        raise error
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.120}".removesuffix(": ")


def is_device_fault(error: Exception) -> bool:
    return _DEVICE_FAULT.search(str(error)) is not None


def of_the_kernel(error: Exception, took_them: bool = False) -> Judgement:
    """On inputs that its reference takes. A kernel may refuse some, so only what cannot be a refusal is a bug."""
    if not is_out_of_memory(error) and (took_them or is_device_fault(error) or isinstance(error, _ACCIDENTS)):
        inputs = "it has taken before" if took_them else "its reference takes"
        return Judgement.of(Problem(Verdict.BUG, Kind.CRASH, f"it fails on inputs that {inputs}: {in_brief(error)}"))
    return Judgement.unchecked(Kind.CRASH, f"the kernel refuses these inputs, or fails on them: {in_brief(error)}")


class Unfinished(Report):
    """Of a kernel that the trials which were judged cannot clear, because of those that were not.

    A shortcut that only other inputs show is no answer where the given ones are in doubt.
    """

    def __init__(self, ledger: Ledger, kernel: str, reasons: Sequence[str], is_given_in_doubt: bool) -> None:
        self._answers = (Verdict.BUG,) if is_given_in_doubt else (Verdict.BUG, Verdict.IMPRECISE)
        super().__init__([ledger], KnownFindings())
        if super().verdict not in (Verdict.BUG, Verdict.IMPRECISE) and not self.own_failures:
            passed = plural(self.coverage.checked, "trial")
            ledger.facts["answer"] = f"no verdict on {kernel}: {passed} passed, and {len(reasons)} not: {reasons[0]}."

    @property
    def verdict(self) -> Verdict:
        reached = super().verdict
        return reached if reached in self._answers else Verdict.UNCHECKED
