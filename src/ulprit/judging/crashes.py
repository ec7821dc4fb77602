"""What it means when code under test gives no result at all. No numerical library is imported here."""

from __future__ import annotations

import re

from ulprit.containment import signals
from ulprit.containment.failures import is_out_of_memory
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

# As CUDA, HIP, Level Zero, Metal and OpenCL word them.
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|address|instruction)|misaligned address|launch fail|device-side assert"
    r"|memory (access )?fault|page fault|segmentation fault|access violation|device.lost|hardware exception",
    re.IGNORECASE,
)
# Nobody turns an input down with one of these, as a table of supported sizes does with a KeyError.
_ACCIDENTS = (IndexError, ZeroDivisionError, NameError, AttributeError)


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


def of_a_process(ending: str | None, *, is_its_fault: bool, is_from_outside: bool) -> Problem:
    """`ending` is None for a process that hangs."""
    if is_from_outside or not is_its_fault:
        reason = f"the search's process {ending or 'hung'}{', as when memory runs out' * is_from_outside}"
        return Problem(Verdict.UNCHECKED, Kind.CHECK_FAILED, reason)
    if ending is None:
        return Problem(Verdict.BUG, Kind.HANG, "it hangs: the search gave up waiting for it")
    return Problem(Verdict.BUG, Kind.CRASH, f"it crashes: the process {ending}")


def only_under_the_check(problem: Problem) -> Problem:
    """In place of a crash or a hang that the same case has not shown as a plain program."""
    reason = f"under the check {problem.summary}. Without it the same case runs, so the fault may be ulprit's"
    return Problem(Verdict.UNCHECKED, Kind.CHECK_FAILED, reason)
