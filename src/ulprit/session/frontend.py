"""What a framework's frontend is. docs/architecture.md says how to add one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.containment import clock, signals
from ulprit.containment.stack import Headroom
from ulprit.diagnosis.computation import Computation, listed
from ulprit.diagnosis.computation_case import ComputationCase
from ulprit.diagnosis.diagnostician import Fault
from ulprit.judging.bounds.blockwise import Limits
from ulprit.judging.judge import Judge
from ulprit.numerics.formats import Array
from ulprit.report.environment import describe_host
from ulprit.report.findings import Finding
from ulprit.report.ledger import Method
from ulprit.rules.call import described
from ulprit.session.budget import Budget
from ulprit.session.event import Event, Site, first_few
from ulprit.session.execution import Execution
from ulprit.session.guard import contained
from ulprit.session.memory import require_room
from ulprit.session.session import Session, Sessions
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Problem, Verdict

# Chosen. Without a screen, `auto` samples work that has been judged before. It may add half to the program's time, and
# the first 20 s of checking are free.
REPEATS_PERCENT, REPEATS_RESERVE_SECONDS = 50, 40.0


class Frontend:
    """One for each framework and process. Its hook hands each piece of work to `observe`."""

    def __init__(self) -> None:
        self.sessions = Sessions()
        self._judge, self._repeats = Judge(), Budget(REPEATS_PERCENT, REPEATS_RESERVE_SECONDS)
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
            self._judge, self._repeats = Judge(), Budget(REPEATS_PERCENT, REPEATS_RESERVE_SECONDS)
        self.sessions = sessions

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
        self, computation: Computation, args: Sequence[Any], execute: Callable[[], Any], is_new: bool = True
    ) -> tuple[Any, Judgement]:
        """`execute` is the program's own call, which returns a sequence of arrays. It happens once, come what may."""
        if not self.sessions:
            return execute(), Judgement(Verdict.UNCHECKED)
        execution = Execution(execute, may_wait=True)
        event = execution.event = _Observed(computation.name, "", Site(), self, computation)
        with Headroom():
            check = partial(self._checked, execution, event, args, is_new)
            return execution.under(check, lambda: event, self.sessions), event.judgement

    def _checked(self, execution: Execution, event: _Observed, args: Sequence[Any], is_new: bool) -> Any:
        sessions, computation = self.sessions, event.computation
        is_sampled = sessions.budget is not None or not (is_new or sessions.depth is Depth.FULL)
        budget = sessions.budget or self._repeats
        if not sessions.want(event.op) or (budget.is_spent() and is_sampled):
            sessions.count_left_out(event.op, self.device_of(args))
            event.is_recorded = True
            return execution()
        started, inputs = clock.monotonic(), None
        with contained(self.unwatched, event.fail):
            event.site = Site.here()
            inputs = event.arrays = computation.inputs_of(args)  # now, since they may be overwritten
        budget.charge(clock.monotonic() - started)
        execution.function = partial(self._awaited, execution.function)
        with sessions.working_on(event.op):
            results = execution()
        started = clock.monotonic()
        with contained(self.unwatched, event.fail):
            event.device = self.device_of(results)
            if inputs is not None:
                ran = computation.ran(inputs, self.read_results(results), event.device)
                with sessions.working_on(f"the check of {event.op}"):
                    outcome = self._judge.of_graph(ran, Limits(claim=require_room))
                event.judgement, event.missable = outcome.judgement, outcome.missable
                event.reference, event.method = ran.reference, Method.FULL
                if not ran.graph.nodes and event.judgement.verdict is Verdict.EXACT:  # it only hands arrays on
                    sessions.count_unneeded()
                    event.is_recorded = True
        event.seconds = clock.monotonic() - started
        budget.charge(event.seconds)
        if not event.is_recorded:
            with contained(self.unwatched):
                sessions.record(event)
                sessions.diagnose(event, partial(self._fault, event))
        if not event.is_recorded:
            sessions.record(event)
        return results

    def _awaited(self, execute: Callable[[], Any]) -> Any:
        self.wait_for(results := execute())
        return results

    def _fault(self, event: _Observed, problem: Problem) -> Fault:
        key = event.op, event.site.line, event.device, frozenset(each.dtype for each in event.arrays), problem.kind
        case = partial(ComputationCase, event.computation, event.arrays, event.device, problem, event.seconds)
        return Fault(key, partial(case, unwatched=self.unwatched, environment=event.environment()))


@dataclass
class _Observed(Event):
    frontend: Frontend
    computation: Computation
    arrays: list[Array] = field(default_factory=list)

    def finding(self, problem: Problem, root: Path, heals: bool) -> Finding:
        graph = listed(self.computation.outline(), root) if problem.is_a_fault else []
        return replace(super().finding(problem, root, heals), graph=graph)

    def inputs(self) -> list[str]:
        return first_few(described(self.arrays))

    def switches(self, problem: Problem) -> list[str]:
        return self.frontend.switches(problem)

    def environment(self) -> dict[str, Any]:
        return self.frontend.environment(self.device)
