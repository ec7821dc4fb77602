"""The way of one call that a frontend hands over whole: past a screen or to the host, and then into the ledgers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulprit.containment import clock
from ulprit.diagnosis.computation import Computation, listed
from ulprit.diagnosis.computation_case import ComputationCase
from ulprit.diagnosis.diagnostician import Fault
from ulprit.judging.bounds.blockwise import Limits
from ulprit.judging.judge import Judge
from ulprit.numerics.formats import Array
from ulprit.report.findings import Finding
from ulprit.report.ledger import Method, Tally
from ulprit.rules.call import described
from ulprit.session.budget import Account
from ulprit.session.event import Event, Site, first_few
from ulprit.session.execution import Execution
from ulprit.session.guard import contained
from ulprit.session.memory import require_room
from ulprit.session.screens import Profile, Resident, Run, Screens, Suspicion, size_in_bytes
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Problem, Verdict

if TYPE_CHECKING:
    from ulprit.session.frontend import Frontend

# Chosen. Repeated work that cannot be screened is sampled, and so are suspicions that keep coming. That may add half to
# the program's time, and the first 20 s of it are free.
REPEATS_PERCENT, REPEATS_RESERVE_SECONDS = 50, 40.0
MOST_FAILURES = 8  # chosen


class Host:
    def __init__(self) -> None:
        self.judge, self.repeats = Judge(), Account(REPEATS_PERCENT, REPEATS_RESERVE_SECONDS)


@dataclass
class Observed(Event):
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

    def fault(self, problem: Problem) -> Fault:
        key = self.op, self.site.line, self.device, frozenset(each.dtype for each in self.arrays), problem.kind
        case = partial(ComputationCase, self.computation, self.arrays, self.device, problem, self.seconds)
        return Fault(key, partial(case, unwatched=self.frontend.unwatched, environment=self.environment()))


class Course:
    def __init__(
        self, host: Host, screens: Screens, execution: Execution, event: Observed, resident: Resident | None
    ) -> None:
        self._host, self._screens, self._execution, self._event = host, screens, execution, event
        self._frontend, self._sessions = event.frontend, event.frontend.sessions
        self._resident = resident if self._sessions.depth is Depth.AUTO else None
        self._profile = Profile()
        self._payer = screens.unscreened[event.op] if resident is None else resident.code

    def run(self, args: Sequence[Any]) -> Any:
        if self._resident is not None:
            self._profile = self._screens.profile(self._resident.code, self._resident.place(args))
        profile, budget, audits = self._profile, self._sessions.budget, self._screens.audits
        size = partial(size_in_bytes, args)
        if not self._sessions.want(self._event.op) or not (budget is None or budget.grants(self._payer, size)):
            return self._gone_by(args, is_between=False)
        if profile.is_new:
            return self._on_the_host(args, None if self._resident is None else audits)
        if (presumed := profile.presumed) is None:
            is_spent = budget is None and self._host.repeats.is_spent()
            return self._gone_by(args, is_between=False) if is_spent else self._on_the_host(args, self._host.repeats)
        if not audits.is_spent():
            return self._on_the_host(args, audits)
        if profile.passes <= 0:
            return self._past_a_screen(args, presumed)
        profile.passes, profile.unanswered = profile.passes - 1, profile.unanswered + 1
        return self._gone_by(args, is_between=presumed.verdict is not Verdict.UNCHECKED and not profile.is_in_doubt)

    def _gone_by(self, args: Sequence[Any], is_between: bool) -> Any:
        self._count(self._frontend.device_of(args), is_between)
        return self._execution()

    def _count(self, device: str, is_between: bool) -> None:
        op, self._event.is_recorded = self._event.op, True
        if is_between:
            self._sessions.count(Tally(op, device, "", 0, Verdict.ROUNDING, self._profile.reference, Method.BETWEEN), 1)
        else:
            self._sessions.count_left_out(op, device)

    @contextmanager
    def _paid(self, account: Account | None, on_failure: Callable[[Judgement], object]) -> Iterator[None]:
        started = clock.monotonic()
        with contained(self._frontend.unwatched, on_failure):
            yield
        if account is not None:
            account.charge(clock.monotonic() - started)
        if self._sessions.budget is not None:
            self._sessions.budget.charge_to(self._payer, clock.monotonic() - started)

    def _without_screens(self, failure: Judgement) -> None:
        """The host takes the next call, and samples all of them if this keeps happening."""
        profile = self._profile
        profile.presumed, profile.answer, profile.failures = None, None, profile.failures + 1

    def _saved(self, args: Sequence[Any]) -> Sequence[Any] | None:
        if self._resident is not None and self._resident.is_repeatable and self._profile.failures < MOST_FAILURES:
            with self._paid(None, self._without_screens):
                return self._resident.saved(args)
        return None

    def _executed(self, waits: bool) -> Any:
        """What the wait raises is the program's own error."""
        execute = self._execution.function

        def awaited() -> Any:
            self._frontend.wait_for(results := execute())
            return results

        self._execution.function = awaited if waits else execute
        with self._sessions.working_on(self._event.op):
            return self._execution()

    def _on_the_host(self, args: Sequence[Any], account: Account | None) -> Any:
        event, inputs, self._profile.is_new = self._event, None, False
        with self._paid(account, event.fail):
            event.site = Site.here()
            inputs = event.arrays = event.computation.inputs_of(args)  # now, since they may be overwritten
        saved = None if inputs is None else self._saved(args)
        results = self._executed(waits=inputs is not None)
        with self._paid(account, event.fail):
            event.device = self._frontend.device_of(results)
            if inputs is not None and not self._judge(event, results):  # it only hands arrays on
                self._sessions.count_unneeded()
                event.is_recorded, saved = True, None
        self._adopt(None if saved is None else Run(saved, results))
        self._record()
        return results

    def _judge(self, event: Observed, results: Sequence[Any]) -> bool:
        """Says whether there was anything to judge."""
        started = clock.monotonic()
        ran = event.computation.ran(event.arrays, self._frontend.read_results(results), event.device)
        with self._sessions.working_on(f"the check of {event.op}"):
            outcome = self._host.judge.of_graph(ran, Limits(claim=require_room))
        event.judgement, event.missable = outcome.judgement, outcome.missable
        event.reference, event.method, event.seconds = ran.reference, Method.FULL, clock.monotonic() - started
        return bool(ran.graph.nodes) or event.judgement.verdict is not Verdict.EXACT

    def _adopt(self, run: Run | None) -> None:
        event, profile = self._event, self._profile
        profile.presumed, profile.reference = None, event.reference
        if run is not None and self._resident is not None and event.method is Method.FULL:
            with self._paid(None, self._without_screens):
                self._screens.adopt(profile, self._resident, run, event.arrays, event.judgement)

    def _past_a_screen(self, args: Sequence[Any], presumed: Judgement) -> Any:
        event, profile, suspicion, saved = self._event, self._profile, None, self._saved(args)
        results = self._executed(waits=True)
        event.device = self._frontend.device_of(results)
        if saved is not None and self._resident is not None:
            with self._paid(None, self._without_screens):
                event.site = Site.here()
                suspicion = self._screens.look_at(profile, self._resident, Run(saved, results))
                profile.failures = 0
        if saved is None or suspicion is None:
            self._count(event.device, is_between=False)
        elif not suspicion.is_for_the_host:
            event.judgement, event.reference, event.method = presumed, profile.reference, Method.REPEAT
            event.missable = profile.gap.value or None
        elif (suspicion.differing and not profile.varies) or not self._host.repeats.is_spent():
            self._settle(Run(saved, results), suspicion)
        else:
            profile.is_in_doubt = True
            self._count(event.device, is_between=False)
        self._record()
        return results

    def _settle(self, run: Run, suspicion: Suspicion) -> None:
        """The program's own call comes first. If that is sound, the fault may be in one of ulprit's runs."""
        event, profile = self._event, self._profile
        if suspicion.differing:
            self._host.judge = Judge()  # the device may have changed since its witnesses were asked
        with self._paid(self._host.repeats, event.fail):
            event.arrays = event.computation.inputs_of(run.args)
            self._judge(event, run.results)
        self._adopt(run)
        for own, gap, how in suspicion.differing:
            if profile.presumed is not None:
                with self._paid(self._host.repeats, event.fail):
                    self._judge_its_own(own, gap, how)

    def _judge_its_own(self, run: Run, gap: float, how: str) -> None:
        profile, event = self._profile, replace(self._event, arrays=self._event.computation.inputs_of(run.args))
        self._judge(event, run.results)
        if bugs := [each for each in event.judgement.problems if each.verdict is Verdict.BUG]:
            event.judgement = Judgement.of(*(replace(each, evidence=[*each.evidence, how]) for each in bugs))
            profile.presumed = None
            self._sessions.record_problems(event)
            self._sessions.diagnose(event, event.fault)
        else:
            profile.varies = True
            was_undecided = profile.presumed is not None and profile.presumed.verdict is Verdict.UNCHECKED
            if was_undecided or event.judgement.verdict is not Verdict.UNCHECKED:
                profile.gap.clear(gap)

    def _record(self) -> None:
        event = self._event
        if not event.is_recorded:
            with contained(self._frontend.unwatched):
                self._sessions.record(event)
                self._sessions.diagnose(event, event.fault)
        if not event.is_recorded:
            self._sessions.record(event)
