"""An error inside the checker makes a call `unchecked`, and goes no further."""

from __future__ import annotations

import traceback

from ulprit.containment import signals
from ulprit.errors import NoJudgement
from ulprit.verdicts import Judgement, Kind

OUT_OF_MEMORY = Judgement.unchecked(Kind.CHECK_FAILED, "there was not enough memory to check it")


def failure_of(error: Exception) -> Judgement:
    if isinstance(error, NoJudgement):
        return Judgement.unchecked(error.kind, str(error))
    failure = Judgement.failed(f"the check failed: {describe_failure(error)}")
    return OUT_OF_MEMORY if is_out_of_memory(error) else failure


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA and its likes have an exception of their own for that."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def describe_failure(error: Exception) -> str:
    """Raises the error again if it is the program's own."""
    if signals.is_from_a_handler(error):
        raise error
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    message = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {message} ({frame.f_code.co_filename.rpartition('/')[2]}:{line})"
