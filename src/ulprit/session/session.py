"""One check from its start to its end, for every framework. Sessions may nest, and each sees all work in its span."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ulprit.containment.failures import failure_of
from ulprit.diagnosis.case import Explanation
from ulprit.diagnosis.diagnostician import Diagnostician, Fault
from ulprit.diagnosis.first_look import looked_at
from ulprit.report import recording
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.findings import Finding, Where
from ulprit.report.journal import Journal
from ulprit.report.ledger import NO_CHECK_NEEDED, Ledger, Method, Tally
from ulprit.report.source_lines import shown_path
from ulprit.session.budget import Budget
from ulprit.session.event import SKIPPED, Event
from ulprit.settings import Depth, Effort, Response, Selection
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

NOT_NARROWED = "the ops above are those of the whole function, and were not narrowed down to the fault"


@cache
def left_out(op: str, device: Hashable) -> Tally:
    return Tally(op, str(device), "", 0, Verdict.UNCHECKED, None, Method.SKIPPED)


class Session:
    """`root` is the folder to which file names are relative. With `ledger_after_fork`, forks are checked too."""

    def __init__(
        self,
        ledger: Ledger,
        selection: Selection,
        effort: Effort,
        response: Response,
        root: Path,
        ledger_after_fork: Callable[[], Ledger] | None = None,
    ) -> None:
        self.ledger, self.root, self._ledger_after_fork = ledger, root, ledger_after_fork
        self.depth, self.response, self.wants = effort.depth, response, cache(selection.includes)
        self.wants_everything = selection == Selection()
        self.budget = None if effort.budget is None else Budget(effort.budget)
        self.diagnostician, self._pid = Diagnostician(), os.getpid()
        self.devices: set[Hashable] = set()  # that have run something
        self.calls_file: Path | None = None  # for `ulprit qualify --from`

    @property
    def follows_processes(self) -> bool:
        return self._ledger_after_fork is not None

    def continue_in_child(self) -> bool:
        """After a fork: start a ledger of this process's own, if anyone will read it."""
        with suppress(OSError):  # the run is over, and its journals are gone
            if self._ledger_after_fork is not None and self._pid != os.getpid():
                self.ledger, self.devices, self.calls_file = self._ledger_after_fork(), set(), None
                self._pid = os.getpid()
        return self._pid == os.getpid()

    def record(self, event: Event) -> None:
        """Raises nothing. If the details cannot be had, the verdict is recorded without them."""
        try:
            self._record(event if self.wants(event.op) else replace(event, judgement=SKIPPED))
        except Exception as error:
            judgement, origin = Judgement.combine([event.judgement, failure_of(error)]), (event.op, str(event.device))
            for each in judgement.problems:
                self.record_finding(Finding.of(each, (*origin, Where(*event.site.line))))
            tally = Tally(*origin, *event.site.line, judgement.verdict)
            self.ledger.count(tally, lambda: tally)

    def _record(self, event: Event) -> None:
        (file, line), judgement, method = event.site.line, event.judgement, event.method
        if judgement.verdict is Verdict.UNCHECKED:
            method = Method.SKIPPED if any(each.kind is Kind.SKIPPED for each in judgement.problems) else None
        tally = Tally(
            event.op, str(event.device), shown_path(file, self.root), line, judgement.verdict, event.reference, method
        )
        recording.count(self.ledger, tally, judgement, partial(event.key, root=self.root), partial(self.finding, event))
        with suppress(Exception):
            self._note_the_rest(event)

    def _note_the_rest(self, event: Event) -> None:
        closeness = recording.closeness(event.judgement)
        if event.missable is not None:
            self.ledger.note_missable(event.op, event.missable)
        if closeness is not None and (event.missable is None or event.method is Method.FULL):
            self.ledger.note_closeness("ops", event.op, closeness)
            if (module := event.site.module_path()) is not None:
                self.ledger.note_closeness("modules", module, closeness)
        if event.device not in self.devices:
            self.devices.add(event.device)
            self.note_environment(event.environment())

    def note_environment(self, environment: dict[str, Any]) -> None:
        known = self.ledger.environment
        devices = {**known.get("devices", {}), **environment.get("devices", {})}
        self.ledger.note_environment({**known, **environment, "devices": devices})

    def finding(self, event: Event, problem: Problem) -> Finding:
        return event.finding(problem, self.root, self.response.heal)

    def record_finding(self, finding: Finding) -> None:
        """For a finding about a call that has been counted already."""
        self.ledger.count((finding.origin, finding.verdict, finding.kind), lambda: finding)

    def explained(self, finding: Finding, own: Diagnosis, explanation: Explanation) -> Finding:
        """`own` is what the finding's own call shows, and the explanation may come from another."""
        found = explanation.diagnosis
        if found.repro is not None and found.repro.values is not None and explanation.values is not None:
            self.ledger.attach(found.repro.values, explanation.values)
        notes = [*found.notes, *[NOT_NARROWED] * bool(finding.graph and not (explanation.graph or finding.diagnosis))]
        diagnosis = replace(
            found, location=own.location, picture=own.picture, signature=found.signature or own.signature, notes=notes
        )
        return replace(
            finding,
            diagnosis=diagnosis,
            triggers=explanation.triggers,
            graph=explanation.graph or finding.graph,
            stage=explanation.stage,
        )

    def finish_postponed(self) -> None:
        """The experiments that had to wait for the program's end."""
        self.ledger.note_running("experiments after the program's end")
        for earlier, fuller in self.diagnostician.postponed():
            for key, entry in list(self.ledger.entries.items()):
                if isinstance(entry, Finding) and entry.diagnosis is not None and entry.triggers is earlier.triggers:
                    self.ledger.amend(key, self.explained(entry, entry.diagnosis, fuller))
        self.ledger.note_running("")


class Sessions:
    """Those that a frontend reports to, the outermost first. The most thorough sets the effort."""

    def __init__(self, members: Iterable[Session] = ()) -> None:
        self._members = list(members)
        budgets = [each.budget for each in self._members if each.budget is not None]
        self.budget = max(budgets, key=lambda each: each.percent, default=None) if len(budgets) == len(self) else None
        self.depth = Depth.FULL if any(each.depth is Depth.FULL for each in self) else Depth.AUTO
        self.judge_steps = bool(self._members) and all(each.depth is Depth.STEPS for each in self)
        self.outlive_a_crash = any(isinstance(each.ledger, Journal) for each in self)
        self.heals = any(each.response.heal for each in self)

    def __iter__(self) -> Iterator[Session]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def want(self, op: str) -> bool:
        return any(each.wants(op) for each in self._members)

    def record(self, event: Event) -> None:
        for session in self._members:
            session.record(event)
        event.is_recorded = True

    def record_problems(self, event: Event) -> None:
        """Of a call that ulprit has made itself, or that has been counted already."""
        for session, problem in ((each, problem) for each in self._members for problem in event.judgement.problems):
            if session.wants(event.op):
                session.ledger.count(event.key(problem, session.root), partial(session.finding, event, problem))

    def count(self, tally: Tally, times: int) -> None:
        for session in self._members:
            own = tally if tally.verdict is None or session.wants(tally.op) else left_out(tally.op, tally.device)
            session.ledger.count(own, lambda: own, times)  # noqa: B023

    def count_unneeded(self) -> None:
        self.count(NO_CHECK_NEEDED, 1)

    def count_left_out(self, op: str, device: Hashable) -> None:
        self.count(left_out(op, device), 1)

    def note_running(self, work: str) -> None:
        for session in self._members:
            session.ledger.note_running(work)

    @contextmanager
    def working_on(self, work: str) -> Iterator[None]:
        """A status line names work that takes long, and the report names that in which a signal came."""
        self.note_running(work)
        try:
            yield
        finally:
            self.note_running("")

    def diagnose(self, event: Event, fault: Callable[[Problem], Fault]) -> None:
        """Its problems share the experiments on the first, which is the likely cause of the others."""
        for session, problem in ((each, problem) for each in self._members for problem in event.faults):
            finding = session.ledger.entries.get(key := event.key(problem, session.root))
            if isinstance(finding, Finding) and finding.diagnosis is None:
                with self.working_on(f"experiments on {event.op}"):
                    found = self.diagnosed(session, finding, problem, fault(event.faults[0]))
                session.ledger.amend(key, found)

    def diagnosed(self, session: Session, finding: Finding, problem: Problem, fault: Fault) -> Finding:
        explanation = self._members[0].diagnostician.explain(fault, session.response, session.root)
        return session.explained(finding, looked_at(problem), explanation)
