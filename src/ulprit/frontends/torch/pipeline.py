"""The way of one computing call: to the host or past a screen, then into the ledgers, and a fault on to diagnosis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.containment.failures import OUT_OF_MEMORY, is_out_of_memory
from ulprit.frontends.torch.calls.call_list import CallList
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import Checker, host_limits
from ulprit.frontends.torch.contracts.transfers import unreliable_clones
from ulprit.frontends.torch.experiments.case import fault_of
from ulprit.frontends.torch.faults import Faults
from ulprit.frontends.torch.healing import healed
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.schema import ALLOCATIONS, Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.screening.backlog import Backlog, readings_of
from ulprit.frontends.torch.screening.checksums import Folds
from ulprit.frontends.torch.screening.planner import Planner
from ulprit.frontends.torch.screening.profiles import CHECKSUM, INPUTS, RANGE, Profile
from ulprit.frontends.torch.screening.screen import Screen, first_readings
from ulprit.report.ledger import Method
from ulprit.session import blind_spots
from ulprit.session.budget import Budget
from ulprit.session.event import SKIPPED
from ulprit.session.session import Sessions
from ulprit.settings import Depth
from ulprit.verdicts import Circumstance, Judgement, Kind, Verdict

# Chosen. Beyond these a call is sampled, in units of an elementwise op's time for one element.
FIRST_WORK, AUDIT_WORK = 2**26, 2**24
Readings = dict[tuple[str, int], float]


class Pipeline:
    def __init__(self) -> None:
        self.sessions = Sessions()
        self._calls: CallList | None = None
        self.checker, self.faults = Checker(), Faults()
        self.planner, self._folds, self._backlog = Planner(), Folds(), Backlog()
        self.budget: Budget | None = None
        self.depth, self._heals, self._op_seconds = Depth.AUTO, False, 0.0

    def serve(self, sessions: Sessions) -> None:
        self.settle()
        if not self.sessions:  # between two checks the program may have replaced any kernel
            self.checker.forget_kernels()
            self.faults, self.planner, self._folds = Faults(), Planner(), Folds()
        self.sessions, self.depth, self.budget, self._heals = sessions, sessions.depth, sessions.budget, sessions.heals
        file = next((each.calls_file for each in sessions if each.calls_file), None)
        self._calls = None if file is None else self._calls or CallList(file)

    def continue_in_child(self, sessions: Sessions) -> None:
        self._backlog.take()  # the parent settles it
        self.sessions, self._calls = sessions, None

    def computed_nothing(
        self, op: Op, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if schema.base in ALLOCATIONS and schema.namespace == "aten":
            with guarded(HostState.current()):
                self._allocated(op, schema.bind(args, kwargs), result)
        elif self.checker.unwritten.has_suspects:
            with guarded(HostState.current(), partial(blind_spots.note, schema.name)):
                self.checker.unwritten.viewed(result)
        self.sessions.count_unneeded()

    def _allocated(self, op: Op, arguments: dict[str, Any], tensor: torch.Tensor) -> None:
        """Following unwritten memory takes the host, so beyond the warm-up only the first of each signature is."""
        if self.budget is not None or devices.is_capturing(tensor.device):
            return
        profile = self.planner.profile(op, arguments)
        if self.depth is Depth.FULL or self.planner.is_warming_up or not profile.checks:
            profile.checks += 1
            self.checker.unwritten.allocated(tensor)

    def leaves_out(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the budget has no room for this call."""
        budget = self.budget
        if budget is None:
            return False
        return not budget.affords(self.planner.profile(op, describe_op(op).bind(args, kwargs)).checks)

    def run(self, call: Callable[[], Any], op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent) -> Any:
        """`call` is the program's own."""
        if (budget := self.budget) is None or devices.is_capturing(event.device):
            return self._routed(call, op, args, kwargs, event)
        devices.wait_for(tensors_in(event.arguments))  # what is queued there is the program's time
        started = clock.monotonic()
        result = self._routed(call, op, args, kwargs, event)
        budget.charge(clock.monotonic() - started - self._op_seconds)
        return result

    def _routed(
        self, call: Callable[[], Any], op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent
    ) -> Any:
        screens: list[Screen] = []
        profile, is_wanted = None, self.sessions.want(event.op)
        with _looking(event):
            self._before_writes(op, event)
            if is_wanted and (self.depth is Depth.AUTO or self.budget is not None):
                profile = self.planner.profile(op, event.arguments)
                profile.checks += 1
            if self._calls is not None and is_wanted and (profile is None or profile.checks == 1):
                self._calls.note(op, event.arguments, event.device)
            if profile is not None and self._is_screened(profile, event):
                at_once = self._heals or self.budget is not None
                waits = event.device.type != "cpu" and not (at_once or devices.is_on_side_stream(event.device))
                screens.append(Screen(op, args, kwargs, event.host, profile, None if at_once else self._folds, waits))
        if screens:
            return self._past_a_screen(screens, call, event)
        held: list[Observation] = []
        if not is_wanted:
            event.judgement = SKIPPED
        elif not event.judgement.problems:
            with _looking(event):
                self.settle()
                held.append(self.checker.begin(op, args, kwargs, event.device, event.host))
        return self._on_the_host(held, call, event, profile)

    def _before_writes(self, op: Op, event: OpEvent) -> None:
        schema = describe_op(op)
        if self._folds and (schema.written or schema.is_collective):
            written = event.arguments if schema.is_collective else [event.arguments[name] for name in schema.written]
            weights = [each for each in tensors_in(written) if is_dense(each) and self._folds.has(each)]
            if weights:
                self.settle()  # a waiting call may have borrowed one
            for weight in weights:
                self._folds.forget(weight)
        if self._backlog.is_due:
            self.settle()

    def _is_screened(self, profile: Profile, event: OpEvent) -> bool:
        if profile.method is None or self.depth is Depth.FULL or clock.monotonic() > profile.next_audit:
            return False
        return not self.checker.needs_the_host(event.arguments, event.device, event.site)

    def _executed(self, call: Callable[[], Any], event: OpEvent, held: list[Any]) -> Any:
        """The program's own op. If the copies that are `held` for its check leave it no room, they have to go."""
        self.sessions.note_running(event.op)
        started = clock.monotonic()
        try:
            try:
                return call()
            except RuntimeError as error:
                if not (held and is_out_of_memory(error)) or not held[0].schema.has_no_effects:
                    raise
            held.clear()
            self.settle()
            event.judgement = OUT_OF_MEMORY
            return call()
        finally:
            if self.budget is not None and not devices.is_capturing(event.device):
                devices.wait_for(tensors_in(event.arguments))
            self._op_seconds = clock.monotonic() - started
            self.sessions.note_running("")

    def _on_the_host(
        self, held: list[Observation], call: Callable[[], Any], event: OpEvent, profile: Profile | None
    ) -> Any:
        started = clock.monotonic()
        result = self._executed(call, event, held)
        if not held:
            return self._closed(None, result, event)
        [observation] = held
        records_graph = (
            torch.is_grad_enabled() or observation.schema.namespace != "aten"
        )  # custom ops run under no_grad
        with _looking(event):
            observation.finish(result)
            event.memory_problem = self.checker.owners.shared_result(observation.schema, observation.inputs(), result)
            if profile is None or self.depth is Depth.FULL:
                self._judge(observation, result, event, None)
            else:
                self._judge_and_learn(observation, result, event, profile)
            event.seconds = clock.monotonic() - started
            self.faults.follow_unwritten(self.checker, observation, event, result, self.sessions)
            if event.judgement.verdict is not Verdict.BUG and event.site.backward_of is None:
                self.faults.test_derivatives(self.checker, observation, event, result, records_graph, self.sessions)
        return self._closed(observation, result, event)

    def _judge(self, observation: Observation, result: Any, event: OpEvent, work: int | None, seed: int = 0) -> None:
        limits = host_limits(work, seed, is_frugal=self.depth is Depth.AUTO)
        event.judgement, event.reference = self.checker.conclude(observation, result, limits, event)
        event.method = Method.SAMPLE if event.judgement.is_sample else Method.FULL

    def _judge_and_learn(self, observation: Observation, result: Any, event: OpEvent, profile: Profile) -> None:
        started, is_first = clock.monotonic(), profile.checks == 1
        self.planner.count_warm_up(sum(each.numel() for each in tensors_in([event.arguments, result])))
        work = FIRST_WORK if (is_first or profile.is_faulty) and self.budget is None else AUDIT_WORK
        self._judge(observation, result, event, work, profile.checks)
        if self.planner.is_warming_up and self.budget is None and not event.judgement.is_sample:
            profile.is_faulty = profile.is_faulty or bool(event.faults)
            return
        profile.adopt(observation, result, event.judgement, event.reference)
        readings = first_readings(profile, event.arguments, result, observation.schema)
        if event.judgement.is_sample and readings.get((CHECKSUM, 0), 0.0) > profile.limit((CHECKSUM, 0)):
            self._judge(observation, result, event, None)  # the sample may have missed what the checksum sees
        self._learn(profile, readings, observation, result, event)
        self.planner.schedule_audit(profile, clock.monotonic() - started)

    def _learn(
        self, profile: Profile, readings: Readings, observation: Observation, result: Any, event: OpEvent
    ) -> None:
        if event.judgement.verdict is not Verdict.UNCHECKED and not event.faults:
            profile.clear(readings)
        profile.adopt(observation, result, event.judgement, event.reference)

    def _past_a_screen(self, held: list[Screen], call: Callable[[], Any], event: OpEvent) -> Any:
        result = self._executed(call, event, held)
        for screen in held:
            with _looking(event):
                screen.finish(result)
                event.memory_problem = self.checker.owners.shared_result(screen.schema, screen.inputs(), result)
                if screen.waits:
                    self._backlog.add(screen, event)
                    return result
                [readings] = readings_of([screen])
                return self._decided(screen, readings, result, event)
        return self._closed(None, result, event)

    def settle(self) -> None:
        """Fetches the readings of the calls that wait, and records those calls."""
        if not self._backlog or not self._backlog.can_be_read:
            return
        waiting, readings = self._backlog.take(), []
        with _looking(waiting[0][1]):
            devices.wait_for_default_streams({event.device for _, event in waiting})
            readings = list(readings_of([screen for screen, _ in waiting]))
        for position, (screen, event) in enumerate(waiting):
            event.judgement = waiting[0][1].judgement if not readings else event.judgement
            with _looking(event):
                if readings:
                    self._decided(screen, readings[position], None, event)
                    continue
            self._closed(None, None, event)

    def _decided(self, screen: Screen, readings: Readings, result: Any, event: OpEvent) -> Any:
        """A reading only raises suspicion. The host decides, on the whole call unless just its values are new."""
        profile = screen.profile
        raised = {name for name, reading in readings.items() if reading > profile.limit(name)}
        if (CHECKSUM, 0) in raised and screen.refold():
            [readings] = readings_of([screen])
            raised = {name for name, reading in readings.items() if reading > profile.limit(name)}
            if raised and screen.waits:
                reason = "its weight was written unseen, before its checksum had been read"
                event.judgement, profile.next_audit = Judgement.unchecked(Kind.INCONCLUSIVE, reason), -math.inf
                return self._closed(None, result, event)
        if not raised and event.memory_problem is None:
            event.judgement, event.reference = profile.presumed, profile.reference
            event.method, event.missable = screen.method, profile.missable
            return self._closed(None, result, event)
        started = clock.monotonic()
        observation, copy = screen.observed([position for kind, position in raised if kind == INPUTS])
        self._judge(observation, copy, event, AUDIT_WORK if all(kind == RANGE for kind, _ in raised) else None)
        if event.judgement.verdict is Verdict.BUG and (doubt := unreliable_clones(observation)) is not None:
            event.judgement, profile.method = doubt, None
        event.seconds = clock.monotonic() - started
        self._learn(profile, readings, observation, copy, event)
        healed = self._closed(observation, copy, event)
        if event.healed:
            screen.write_back()
        return healed if Kind.ALIASED_OUTPUT in event.healed else result

    def _closed(self, observation: Observation | None, result: Any, event: OpEvent) -> Any:
        """Records the call. Returns its result, healed if that is asked for."""
        if observation is not None and event.faults and self._heals:
            result = healed(observation, result, event)
        with _looking(event):
            is_followed = any(each.circumstance is Circumstance.ON_MARKERS for each in event.judgement.problems)
            if event.judgement.verdict is Verdict.UNCHECKED and not is_followed:
                self.checker.unwritten.forget(event.arguments)
            if event.device.type == "cpu":
                event.device = devices.device_of(tensors_in(result))
            self.sessions.record(event)
        if not event.is_recorded:
            self.sessions.record(event)
        if observation is not None and event.faults:  # only now, so that the finding outlives a crash in here
            with guarded(event.host):
                self.sessions.diagnose(
                    event, partial(fault_of, observation, device=event.device, seconds=event.seconds)
                )
        return result


def _looking(event: OpEvent) -> AbstractContextManager[None]:
    """A failure in here leaves the call unchecked, unless a fault has been found already."""
    return guarded(event.host, event.fail)
