"""The program's own call, which has to happen exactly once whatever becomes of its check."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ulprit.containment import signals
from ulprit.containment.failures import failure_of
from ulprit.session.event import Event
from ulprit.session.session import Sessions


class Execution:
    """`may_wait` is for Python code of the program's, which its signals have to reach."""

    def __init__(self, function: Callable[[], Any], may_wait: bool) -> None:
        self.function, self._may_wait = function, may_wait
        self.event: Event | None = None
        self._results: list[Any] = []
        self._error: BaseException | None = None

    def __call__(self) -> Any:
        self._error = None
        try:
            with signals.released() if self._may_wait else nullcontext():
                self._results = [self.function()]
        except BaseException as error:
            self._error = error
            raise
        return self._results[0]

    def under(self, check: Callable[[], Any], blank: Callable[[], Event], sessions: Sessions) -> Any:
        """`check` makes the call and returns its result. If it fails instead, the call is made or recalled here."""
        try:
            return check()
        except Exception as error:
            if error is self._error:
                raise
            failure, event = failure_of(error), self.event or blank()
            if not event.is_recorded:
                event.fail(failure)
                sessions.record(event)
            if self._error is not None:
                raise self._error from self._error.__cause__
        finally:
            self._error = None  # its traceback leads back here, and would keep the tensors alive
        return self._results[0] if self._results else self()
