"""Keeps the checker's own work from the program: none of it is seen, and no failure of it gets through."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType

from ulprit.core.rule import NoJudgement
from ulprit.pytorch import hooks
from ulprit.pytorch.host_state import STANDARD, HostState
from ulprit.verdicts import Judgement, Kind

OUT_OF_MEMORY = Judgement.unchecked(Kind.CHECK_FAILED, "there was not enough memory to check it")


@contextmanager
def guarded(host: HostState, on_failure: Callable[[Judgement], object] = lambda _: None) -> Iterator[None]:
    try:
        with nullcontext() if host is STANDARD else host.set_aside(), hooks.unobserved():
            yield
    except Exception as error:
        on_failure(failure_of(error))


def failure_of(error: Exception) -> Judgement:
    if isinstance(error, NoJudgement):
        return Judgement.unchecked(error.kind, str(error))
    failure = Judgement.unchecked(Kind.CHECK_FAILED, f"the check failed: {describe_failure(error)}")
    return OUT_OF_MEMORY if is_out_of_memory(error) else failure


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA and its likes have an exception of their own for that."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def describe_failure(error: Exception) -> str:
    """Raises the error again if it is the program's own."""
    if any(_is_signal_handler(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {message} ({place.filename.rpartition('/')[2]}:{place.lineno})"


def _is_signal_handler(code: CodeType) -> bool:
    """The program's signal handlers run wherever Python happens to be, and their exceptions are its own."""
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is code for handler in handlers)
