"""Receives every executable that JAX runs. One per process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ulprit.commands.verify.assertion import described
from ulprit.containment import clock, signals
from ulprit.containment.failures import failure_of
from ulprit.containment.quiet import Silenced
from ulprit.containment.stack import Headroom
from ulprit.diagnosis.first_look import looked_at
from ulprit.errors import NoJudgement
from ulprit.frontends.jax import hooks, special
from ulprit.frontends.jax.interpreter import equations, is_key, to_host
from ulprit.frontends.jax.judging import judged
from ulprit.frontends.jax.script import repro_for
from ulprit.frontends.jax.traced import Tracing
from ulprit.judging.jitter.case import Outcome
from ulprit.report.diagnosis import Diagnosis
from ulprit.report.environment import describe_host
from ulprit.report.findings import GraphOp
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.recording import record
from ulprit.report.source_lines import calling_line, owner_of, where
from ulprit.session.trace.writer import Writer
from ulprit.settings import Depth, Effort, Response, Selection
from ulprit.verdicts import Cause, Judgement, Kind, Problem, Verdict

OPENING_SECONDS = 20.0  # of checking, in which `auto` judges every call
USUAL_BUDGET = 50  # percent, for later calls of an executable that has been judged
LARGEST_CALL = 2**27  # elements of all intermediate results together
MOST_OPS = 50
UNSEEN = Judgement(Verdict.UNCHECKED)


@dataclass(eq=False)
class Session:
    ledger: Ledger
    selection: Selection
    effort: Effort
    response: Response
    root: Path

    def __enter__(self) -> None:
        signals.intercept()
        watcher().sessions.append(self)
        watcher().restart()

    def __exit__(self, *exception: object) -> None:
        watcher().sessions.remove(self)


class Watcher:
    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self._own = threading.local()
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._started = self._spent = 0.0
        hooks.watch_executables(self.is_watching, self._run)
        special.watch(self.is_watching, self._run_special)

    def restart(self) -> None:
        self._judged, self._started, self._spent = weakref.WeakSet(), clock.monotonic(), 0.0
        hooks.leave_the_fast_path()

    def is_watching(self) -> bool:
        return bool(self.sessions) and not getattr(self._own, "is_busy", False)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """What runs in here may take the fast path from then on, so that has to be left again."""
        was_busy, self._own.is_busy = getattr(self._own, "is_busy", False), True
        try:
            with hooks.outside_of_traces():
                yield
        finally:
            self._own.is_busy = was_busy
            if self.sessions:
                hooks.leave_the_fast_path()

    def _is_due(self, jaxpr: Any) -> bool:
        """There is no screen for JAX, so once the opening is over, repeated calls are sampled."""
        effort = Effort.most_of([each.effort for each in self.sessions])
        if effort.budget is None and (effort.depth is Depth.FULL or jaxpr not in self._judged):
            return True
        earned = (clock.monotonic() - self._started - self._spent) * (effort.budget or USUAL_BUDGET) / 100
        return self._spent <= earned + OPENING_SECONDS * (effort.budget is None)

    def _run(self, execute: Callable[[], Any], jaxpr: Any, name: str, args: Sequence[Any]) -> Any:
        op, writer = f"jax.{name}", Writer.current
        traced = self._guarded(lambda: Tracing(op, jaxpr, args)) if writer is not None else None
        sessions, inputs = list(self.sessions), list[Any]()

        def prepare() -> None:
            sessions[:] = self._wanting(op, self._is_due(jaxpr))
            inputs.extend(_read(jaxpr, args) if sessions else ())  # now, since they may be donated

        failure = self._guarded(prepare)
        executed, outcome = execute(), Outcome(UNSEEN)
        if sessions:
            jax.block_until_ready(executed[0])
            self._judged.add(jaxpr)
            outcome = failure or self._guarded(lambda: judged(jaxpr, inputs, executed[0]))
            self._record_safely(sessions, op, outcome, inputs, executed[0], jaxpr)
        if isinstance(traced, Tracing):
            traced = self._guarded(partial(traced.finish, executed[0], outcome.judgement))
        if writer is not None and traced is not None:
            writer.give_up(traced.judgement.problems[0].summary)
        return executed

    def _wanting(self, op: str, is_due: bool) -> list[Session]:
        """The others count the call as skipped."""
        sessions = [each for each in self.sessions if is_due and each.selection.includes(op)]
        skipped = Tally(op, jax.default_backend(), "", 0, Verdict.UNCHECKED, None, Method.SKIPPED)
        for session in set(self.sessions) - set(sessions):
            session.ledger.count(skipped, lambda: skipped)
        return sessions

    def _run_special(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with self.unwatched():
            result, op = function(*args), f"jax.scipy.special.{name}"
        outcome = self._guarded(lambda: special.judged(name, args, result))
        self._record_safely(self._wanting(op, is_due=True), op, outcome, list(map(np.asarray, args)), [result], name)
        return result

    def _guarded(self, work: Callable[[], Any]) -> Any:
        """Its result, or an `Outcome` that tells of its failure."""
        started = clock.monotonic()
        with signals.Held(), Headroom(), Silenced(), np.errstate(all="ignore"):
            try:
                with self.unwatched():
                    return work()
            except Exception as error:
                return Outcome(failure_of(error))
            finally:
                self._spent += clock.monotonic() - started

    def _record_safely(self, sessions: list[Session], op: str, outcome: Outcome, *details: Any) -> None:
        """If the details cannot be had, the verdict is recorded without them."""
        if failure := self._guarded(lambda: self._record(sessions, op, outcome, *details)):
            judgement = Judgement.combine([outcome.judgement, failure.judgement])
            for session in sessions:
                record(session.ledger, (op, "", calling_line(session.root)), judgement, looked_at)

    def _record(
        self, sessions: list[Session], op: str, outcome: Outcome, inputs: list[Any], outputs: Sequence[Any], source: Any
    ) -> None:
        """`source` is the jaxpr, or the name of a special function."""
        device = next((each for array in outputs for each in array.devices()), jax.devices()[0])
        name, problems = f"{device.platform}:{device.id}", outcome.judgement.problems
        for session in sessions:
            details: dict[str, Any] = {"inputs": described([each for each in inputs if not is_key(each)][:8])}
            if any(each.is_a_fault for each in problems) and not isinstance(source, str):
                details["graph"] = [_graph_op(each, session.root) for each in list(equations(source))[:MOST_OPS]]
            if any(each.cause is Cause.OPERANDS for each in problems):
                setting = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
                details["switches"] = [f"jax_default_matmul_precision is {setting or 'unset'}; 'highest' avoids it"]
            diagnose = partial(_diagnosis, session, source, inputs)
            record(session.ledger, (op, name, calling_line(session.root)), outcome.judgement, diagnose, **details)
            if outcome.missable is not None:
                session.ledger.note_missable(op, outcome.missable)
            known = session.ledger.environment
            if name not in known.get("devices", {}):
                devices = {**known.get("devices", {}), name: {"name": device.device_kind}}
                session.ledger.note_environment({**known, **describe_host(), "devices": devices})


def _read(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    sizes = (getattr(each.aval, "size", 0) for equation in equations(jaxpr) for each in equation.outvars)
    if sum(sizes) > LARGEST_CALL:
        raise NoJudgement(f"its intermediate results have more than {LARGEST_CALL:,} elements", Kind.TOO_LARGE)
    pairs = zip(args, jaxpr.in_avals, strict=True)
    return [jax.random.clone(each) if is_key(aval) else np.array(each).astype(aval.dtype) for each, aval in pairs]


def _graph_op(equation: Any, root: Path) -> GraphOp:
    line = min(hooks.lines_of(equation), key=lambda each: owner_of(each[0]).value, default=None)
    return GraphOp(equation.primitive.name, line and where(line, root))


def _diagnosis(session: Session, source: Any, inputs: list[Any], problem: Problem) -> Diagnosis:
    diagnosis = looked_at(problem)
    if not problem.is_a_fault or not session.response.seconds:
        return diagnosis
    try:
        with signals.interruptible():
            return _with_experiments(diagnosis, session, source, inputs, problem)
    except signals.Interrupted:
        return replace(diagnosis, notes=["no experiments: a signal came for the program, which would have had to wait"])


def _with_experiments(
    diagnosis: Diagnosis, session: Session, source: Any, inputs: list[Any], problem: Problem
) -> Diagnosis:
    if not isinstance(source, str):  # so that the repro can do without their values too
        source, inputs = hooks.with_constants_as_arguments(source), [*map(to_host, source.consts), *inputs]

    def judge(args: list[Any], is_compiled: bool = True) -> Problem | None:
        if isinstance(source, str):
            outcome = special.judged(source, args, getattr(jax.scipy.special, source)(*args))
        else:
            function = hooks.as_function(source)
            outcome = judged(source, args, (jax.jit(function) if is_compiled else function)(*args))
        return next((each for each in outcome.judgement.problems if each.is_a_fault), None)

    repro, values = repro_for(source, inputs, problem, judge)
    if repro is not None and repro.values is not None:
        session.ledger.attach(repro.values, values)
    is_fused = not isinstance(source, str) and len(source.eqns) > 1 and not source.effects
    workarounds = ["running it op by op, without jit, avoids it"] if is_fused and not judge(inputs, False) else []
    notes = [] if repro else ["there is no repro: it has control flow, or a primitive that cannot be written out"]
    return replace(diagnosis, repro=repro, workarounds=workarounds, notes=notes)


@cache
def watcher() -> Watcher:
    return Watcher()
