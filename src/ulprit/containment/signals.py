"""The program's signal handlers wait until the check of an op is over.

Python runs a handler wherever the main thread happens to be. Without the check that is never inside an op. With it,
the handler would find a lock taken and autograd off, and what it raises would look like a failure of the checker.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

# These come all the time, or from the checker's own child processes, and ask for nothing urgent.
ROUTINE = frozenset({signal.SIGCHLD, signal.SIGWINCH, signal.SIGPROF, signal.SIGVTALRM})


class Interrupted(BaseException):
    """Ends optional work, so that a handler need not wait for it. No `except Exception` stops it."""


class _State(threading.local):
    def __init__(self) -> None:
        self.holds, self.may_interrupt = 0, False
        self.waiting: dict[int, Callable[[], object]] = {}  # like the system, one of each signal
        self.raised: BaseException | None = None


_state = _State()


@dataclass(frozen=True)
class _Patient:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _state.waiting[number] = partial(self.handler, number, frame)
        if not _state.holds:
            _deliver()
        elif _state.may_interrupt and number not in ROUTINE:
            _state.may_interrupt = False
            raise Interrupted


def _deliver() -> None:
    while _state.waiting:
        try:
            _state.waiting.pop(next(iter(_state.waiting)))()
        except Exception as error:
            _state.raised = error
            raise


def is_from_a_handler(error: BaseException) -> bool:
    return error is _state.raised


def _needs_patience(handler: object) -> bool:
    """Ctrl-C should not wait, and nothing in the checker catches its exception."""
    return callable(handler) and handler is not signal.default_int_handler


@cache
def _stand_between() -> None:
    """Below `signal.signal`, which the program may have imported by name. It gets back only its own handlers."""
    module: Any = __import__("_signal")
    install, look_up = module.signal, module.getsignal

    def own(handler: object) -> object:
        return handler.handler if isinstance(handler, _Patient) else handler

    module.signal = lambda number, new: own(install(number, _Patient(new) if _needs_patience(new) else new))
    module.getsignal = lambda number: own(look_up(number))


@cache
def _adopt_earlier_handlers() -> None:
    for number in signal.valid_signals():
        if _needs_patience(handler := signal.getsignal(number)):
            signal.signal(number, handler)


def intercept() -> None:
    _stand_between()
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        _adopt_earlier_handlers()


class Held:
    """Handlers run when the outermost of these blocks ends, inside `as_in_the_program`."""

    def __init__(self, as_in_the_program: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self._as_in_the_program = as_in_the_program

    def __enter__(self) -> None:
        _state.holds += 1

    def __exit__(self, *exception: object) -> None:
        _state.holds -= 1
        if _state.waiting and not _state.holds:
            with self._as_in_the_program():
                _deliver()


@contextmanager
def released() -> Iterator[None]:
    """For the program's own Python code, which may be waiting for a signal."""
    holds, _state.holds = _state.holds, 0
    try:
        _deliver()
        yield
    finally:
        _state.holds = holds


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside `Held`: work that takes long and can be done without. A signal ends it with `Interrupted`."""
    if _state.waiting.keys() - ROUTINE:
        raise Interrupted
    earlier, _state.may_interrupt = _state.may_interrupt, True
    try:
        yield
    finally:
        _state.may_interrupt = earlier and _state.may_interrupt
