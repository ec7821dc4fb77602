"""What a framework's frontend is. docs/architecture.md says how to add one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ulprit.containment import signals
from ulprit.containment.stack import Headroom
from ulprit.diagnosis.computation import Computation
from ulprit.numerics.formats import Array
from ulprit.report.environment import describe_host
from ulprit.session.course import Course, Host, Observed
from ulprit.session.event import Site
from ulprit.session.execution import Execution
from ulprit.session.screens import Resident, Screens
from ulprit.session.session import Session, Sessions
from ulprit.verdicts import Judgement, Problem, Verdict


class Frontend:
    """One for each framework and process. Its hook hands each piece of work to `observe`."""

    def __init__(self) -> None:
        self.sessions = Sessions()
        self._host = Host()
        self._screens = Screens(None)
        os.register_at_fork(after_in_child=self._continue_in_child)

    @contextmanager
    def reporting_to(self, session: Session) -> Iterator[None]:
        signals.intercept()
        self._serve(Sessions([*self.sessions, session]))
        try:
            yield
        finally:
            self._serve(Sessions(each for each in self.sessions if each is not session))

    def _serve(self, sessions: Sessions) -> None:
        if not self.sessions:  # between two checks the program may have replaced any kernel
            self._host = Host()
        self.sessions, self._screens = sessions, Screens(sessions.budget)

    def _continue_in_child(self) -> None:
        self.sessions = Sessions(each for each in self.sessions if each.continue_in_child())

    def unwatched(self) -> AbstractContextManager[Any]:
        """Around ulprit's own use of the framework, which its hook must not see."""
        return nullcontext()

    def wait_for(self, results: Any) -> None:
        """What this raises is the program's own error."""

    def read_results(self, results: Any) -> list[Array | None]:
        return list(map(np.asarray, results))

    def device_of(self, arrays: Sequence[Any]) -> str:
        return "cpu"

    def switches(self, problem: Problem) -> list[str]:
        """The settings behind a shortcut."""
        return []

    def environment(self, device: str) -> dict[str, Any]:
        return {**describe_host(), "devices": {device: {}}}

    def observe(
        self,
        computation: Computation,
        args: Sequence[Any],
        execute: Callable[[], Any],
        resident: Resident | None = None,
    ) -> tuple[Any, Judgement]:
        """`execute` is the program's own call, which returns a sequence of arrays. It happens once, come what may.

        Without a `resident` there is no screen, and the host judges every call.
        """
        if not self.sessions:
            return execute(), Judgement(Verdict.UNCHECKED)
        execution = Execution(execute, may_wait=True)
        event = execution.event = Observed(computation.name, "", Site(), self, computation)
        with Headroom():
            check = partial(Course(self._host, self._screens, execution, event, resident).run, args)
            return execution.under(check, lambda: event, self.sessions), event.judgement
