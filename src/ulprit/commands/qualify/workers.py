"""One worker process, seen from outside. When a case crashes or hangs it, that is a finding and a new one goes on."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from ulprit.commands.qualify import cases
from ulprit.commands.qualify.cases import NEWS, PLACE, CaseOutcome, News, Orders, Task
from ulprit.commands.qualify.units import Status, Unit
from ulprit.containment import clock
from ulprit.errors import UsageError
from ulprit.judging.crashes import of_a_process, only_under_the_check
from ulprit.processes.children import end_with_parent, signal_name, start_python
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.environment import rank
from ulprit.report.findings import Where
from ulprit.report.journal import GrowingFile
from ulprit.report.journals import Journals
from ulprit.report.ledger import Ledger
from ulprit.report.recording import record
from ulprit.report.records import from_json
from ulprit.verdicts import Judgement, Problem, Verdict

START_SECONDS = 120.0  # chosen: some plug-ins take half of that
LARGE_PATIENCE = 6  # chosen: times as long, for a large case or for experiments


class _Ending(NamedTuple):
    case: str
    op: str
    problem: Problem


class Worker:
    """`patience` is the time after which a small case counts as hung."""

    def __init__(self, orders: Orders, folder: Path, patience: float) -> None:
        folder.mkdir()
        self._orders = replace(orders, journals=str(folder), events=str(folder / "events"))
        self._folder, self._patience, self._journals, self._own = folder, patience, Journals(folder), Ledger()
        own = rank()
        names = " and ".join(each or "the default device" for each in orders.devices)
        self.unit = Unit(names, own, None if own is None else platform.node(), orders.task)
        self._avoided: list[str] = []
        self._suspect: _Ending | None = None
        self._events, self._failure, self.unusable = GrowingFile(folder / "events"), "", ""
        (folder / "events").touch()
        self._start()

    def _start(self) -> None:
        first = [each for each in self._orders.first if each not in self.unit.retried]
        orders = replace(self._orders, first=first, done=self.unit.rounds, avoided=self._avoided)
        orders = replace(orders, suspect=self._suspect and self._suspect.case)
        (file := self._folder / "orders").write_text(json.dumps(asdict(orders)))
        with (self._folder / "errors").open("wb") as errors:
            self._process = start_python(
                ["-m", "ulprit.commands.qualify.worker.main", str(file)],
                stdout=errors,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is for the supervisor
                preexec_fn=end_with_parent,
            )
        self._case: str | None = None
        self._is_ready, self._started, self._limit = False, clock.monotonic(), clock.monotonic() + START_SECONDS

    @property
    def ledgers(self) -> list[Ledger]:
        return [*self._journals.read(self._process.pid), *self._journals.losses(), self._own]

    def _note(self, news: News) -> None:
        patience, self._failure = self._patience * LARGE_PATIENCE, ""
        match news:
            case cases.Loaded():
                self._environment = news.environment
            case cases.Ready():
                self._begin(news)
            case cases.Starting():
                self._case, patience = news.case, patience if news.is_large else self._patience
            case cases.Survived():
                self._case = None
                self._blame(is_confirmed=False)
            case CaseOutcome():
                self._add(news)
            case cases.DeviceLost():
                self._failure = news.reason
            case cases.Unusable():
                self.unusable = news.reason
            case cases.Finished():
                self.unit.status = Status.FINISHED
        self._limit = clock.monotonic() + (patience if self._is_ready else START_SECONDS)

    def _begin(self, ready: cases.Ready) -> None:
        unit, self._is_ready = self.unit, True
        unit.device, unit.series, unit.own_calls = ready.device, ready.series, ready.own_calls
        self._orders = replace(self._orders, deadline=ready.deadline, least_seconds=0)
        self._patience = max(self._patience, clock.monotonic() - self._started)  # on a host that is busy
        device = self._environment["devices"].get(unit.device, {})
        alike = [device, *(self._environment.get(each) for each in ("libraries", "threads", "switches", "variables"))]
        unit.kind = str(device.get("name", unit.device.partition(":")[0]))
        unit.likeness = hashlib.sha256(json.dumps(alike, sort_keys=True).encode()).hexdigest()[:8]

    def _add(self, outcome: CaseOutcome) -> None:
        is_in_turn = outcome.case not in self._orders.first or outcome.case in self.unit.retried
        self.unit.add(outcome, is_in_turn)
        self._case = None

    def _catch_up(self) -> None:
        for event in self._events.new_records():
            self._note(from_json(NEWS[event["kind"]], event))

    def poll(self) -> None:
        if self.unit.status is not Status.RUNNING:
            return
        code = self._process.poll()
        self._catch_up()
        if self.unusable and self.unit.rank is None:
            raise UsageError(self.unusable)
        if self.unusable:
            self.unit.status, self.unit.reason = Status.FAILED, self.unusable.rstrip(".")
        elif self.unit.status is Status.RUNNING and (code is not None or clock.monotonic() > self._limit):
            self._after_its_end(code)

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a hung driver may not let it go
            self._process.wait(2)
        self._catch_up()

    def _after_its_end(self, code: int | None) -> None:
        how, case, has_been_confirming = self._ending(code), self._case, self._suspect is not None
        self.stop()
        if not self._is_ready or self.unit.task is Task.COLLECTIVES:
            last_words = (self._folder / "errors").read_text(errors="replace").strip().rpartition("\n")[2][:200]
            self.unit.status = Status.FAILED
            self.unit.reason = f"its worker {how}{' as it started' * (not self._is_ready)}"
            self.unit.reason += f": {last_words}" * bool(last_words)
            return
        if case is not None and self._case == case:
            self._suspect = self._suspect or self._suspected(case, how, code)
            if has_been_confirming or self._suspect.problem.verdict is not Verdict.BUG:
                self._blame(is_confirmed=True)
        has_more = case is not None and bool(set(self._orders.first) - set(self.unit.retried))
        goes_on = has_more if self._orders.stops_after_first else time.time() < self._orders.deadline
        if goes_on or self._suspect is not None:
            self._start()
        else:
            self.unit.status = Status.FINISHED

    def _ending(self, code: int | None) -> str:
        if code is None:
            return "hung"
        if self._failure:
            return f"left the device unusable ({self._failure})"
        return f"was ended by {signal_name(code)}" if code < 0 else f"exited with {code}"

    def _suspected(self, case: str, how: str, code: int | None) -> _Ending:
        """Outside the op itself it is the checker's fault, unless the device works while the host goes on."""
        running = next((each.running for each in self._journals.read(0) if each.pid == self._process.pid), "")
        op = running if running.startswith("aten.") else f"{PLACE}.{case.split('/')[1]}"
        is_its_fault = bool(running or self._failure or self.unit.device != "cpu")
        is_killed = code in (-signal.SIGKILL, -signal.SIGTERM)
        problem = of_a_process(None if code is None else how, is_its_fault=is_its_fault, is_from_outside=is_killed)
        self._add(CaseOutcome(case, refusal=f"the process {how}"))
        return _Ending(case, op, problem)

    def _blame(self, is_confirmed: bool) -> None:
        """The device gets the blame only for what it does without the check too."""
        assert self._suspect is not None
        (case, op, problem), self._suspect = self._suspect, None
        problem = problem if is_confirmed else only_under_the_check(problem)
        hint = Diagnosis(notes=[f"to see it again, add --case {case} to the same command"])
        origin, place = (op, self.unit.device, Where(PLACE, 0, f"case {case}")), {"rank": self.unit.rank}
        record(self._own, origin, Judgement.of(problem), lambda _: hint, "rule", host=self.unit.host, **place)  # type: ignore[arg-type]
        if problem.verdict is Verdict.BUG:
            self._avoided.append(op)
            self.unit.accuse(op, case)
