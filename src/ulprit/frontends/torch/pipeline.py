"""The way of one computing call: to the host or past a screen, then into the ledgers, and a fault on to diagnosis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.containment.failures import OUT_OF_MEMORY, is_out_of_memory
from ulprit.frontends.torch.calls.call_list import CallList
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import Checker, host_limits
from ulprit.frontends.torch.experiments.case import fault_of
from ulprit.frontends.torch.faults import Faults
from ulprit.frontends.torch.healing import healed
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.host_state import HostState
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.screening.backlog import Backlog, readings_of
from ulprit.frontends.torch.screening.bypass import Bypass
from ulprit.frontends.torch.screening.checksums import Folds
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.planner import Planner, Route
from ulprit.frontends.torch.screening.profiles import Gauge, Profile, Readings
from ulprit.frontends.torch.screening.screen import Replayed, Screen, first_readings
from ulprit.frontends.torch.screening.suspicion import ON_A_KEPT_CALL, SAMPLE_WORK, UNSEEN_WRITE, Host
from ulprit.report.ledger import Method, Tally
from ulprit.session import blind_spots
from ulprit.session.budget import Budget
from ulprit.session.cadence import LONGEST_PERIOD
from ulprit.session.event import SKIPPED
from ulprit.session.session import Sessions
from ulprit.settings import Depth
from ulprit.verdicts import Circumstance, Judgement, Kind, Verdict

FIRST_WORK = 2**26  # chosen: beyond it a first call is sampled, in units of an elementwise op's time for one element
REFUSALS = RuntimeError, IndexError, ValueError
KEPT_CALLS, LARGEST_KEPT = 16, 2**24  # chosen: of new sizes that no host has judged, and the bytes of one


class Pipeline:
    def __init__(self) -> None:
        self.sessions = Sessions()
        self._calls: CallList | None = None
        self.checker, self.faults = Checker(), Faults()
        self.planner, self._folds, self._backlog = Planner(), Folds(), Backlog()
        self.bypass = Bypass(self.sessions, self.planner, self._is_clear)
        self._host = Host(self._judge, self._report_its_own, self.checker.forget_witnesses, heals=False)
        self._new_sizes: dict[Profile, tuple[Screen, OpEvent]] = {}
        self.budget: Budget | None = None
        self.depth, self._op_seconds = Depth.AUTO, 0.0

    def serve(self, sessions: Sessions) -> None:
        self.settle()
        self._judge_new_sizes()
        if not self.sessions or not sessions:  # between two checks the program may have replaced any kernel
            self.planner, self._folds, self._backlog = Planner(), Folds(), Backlog()
        if not self.sessions:
            self.checker.forget_kernels()
            self.faults = Faults()
        self.sessions, self.depth, self.budget = sessions, sessions.depth, sessions.budget
        self._host.heals, self.bypass = sessions.heals, Bypass(sessions, self.planner, self._is_clear)
        self.planner.look_at_the_next_calls()
        file = next((each.calls_file for each in sessions if each.calls_file), None)
        self._calls = None if file is None else self._calls or CallList(file)

    def continue_in_child(self, sessions: Sessions) -> None:
        self._backlog.take()  # the parent settles it
        self.sessions, self._calls, self._new_sizes = sessions, None, {}
        self.bypass = Bypass(sessions, self.planner, self._is_clear, gathers=False)  # a fork ends without notice

    def _is_clear(self, route: Route, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not self.checker.unwritten.is_empty() and self.checker.unwritten.reaches([args, kwargs]):
            return False
        if route.schema.written and self._folds:
            with guarded(HostState.current()):
                self._before_writes(route.schema, route.schema.bind(args, kwargs))
        return True

    def computed_nothing(
        self, op: Op, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if self.planner.route(op).allocates:
            with guarded(HostState.current()):
                self._allocated(op, args, kwargs, result)
        elif self.checker.unwritten.has_suspects:
            with guarded(HostState.current(), partial(blind_spots.note, schema.name)):
                self.checker.unwritten.viewed(result)
        self.sessions.count_unneeded()

    def _allocated(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], tensor: torch.Tensor) -> None:
        """Following unwritten memory takes the host, so beyond the warm-up only the first of each signature is."""
        if self.budget is not None or devices.is_capturing(tensor.device):
            return
        profile = self.planner.profile(op, args, kwargs)
        if self.depth is Depth.FULL or self.planner.is_warming_up or not profile.checks:
            profile.checks += 1
            self.checker.unwritten.allocated(tensor)

    def run(self, call: Callable[[], Any], op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent) -> Any:
        """`call` is the program's own."""
        if (rations := self.bypass.rations) is None or devices.is_capturing(event.device):
            return self._routed(call, op, args, kwargs, event)
        devices.wait_for(tensors_in(event.arguments))  # what is queued there is the program's time
        started, profile = clock.monotonic(), self.planner.profile(op, args, kwargs)
        result = self._routed(call, op, args, kwargs, event)
        rations.charge(profile, clock.monotonic() - started - self._op_seconds)
        return result

    def _routed(
        self, call: Callable[[], Any], op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent
    ) -> Any:
        screens: list[Screen] = []
        profile, is_wanted = None, self.sessions.want(event.op)
        with _looking(event):
            if self._folds:
                self._before_writes(describe_op(op), event.arguments)
            if self._backlog.is_due:
                self.settle()
            if is_wanted and (self.depth is Depth.AUTO or self.budget is not None):
                profile = self.planner.profile(op, args, kwargs)
                profile.checks += 1
            if self._calls is not None and is_wanted and (profile is None or profile.has_a_new_size):
                self._calls.note(op, event.arguments, event.device)
            if profile is not None and self._is_screened(op, profile, event):
                screens.append(self._screen(op, args, kwargs, event, profile))
        if screens:
            return self._past_a_screen(screens, call, event)
        held: list[Any] = []
        if not is_wanted:
            event.judgement = SKIPPED
        elif not event.judgement.problems:
            with _looking(event):
                if event.device.type != "cpu" and not describe_op(op).is_collective:  # the host has to wait anyway
                    self.settle()
                held.append(self.checker.begin(op, args, kwargs, event.device, event.host))
                if profile is not None and self._wants_an_answer(op, profile, event):
                    with suppress(RuntimeError):  # the device lacks memory or an op, and audits take its place
                        held.append(KnownAnswer(op, args, kwargs))
        return self._on_the_host(held, call, event, profile)

    def _before_writes(self, schema: Schema, arguments: dict[str, Any]) -> None:
        written = arguments if schema.is_collective else [arguments[name] for name in schema.written]
        weights = [each for each in tensors_in(written) if is_dense(each) and self._folds.has(each)]
        if any(map(self._backlog.has_borrowed, weights)):
            self.settle()
        for weight in weights:
            self._folds.forget(weight)

    def _is_screened(self, op: Op, profile: Profile, event: OpEvent) -> bool:
        if profile.method is None or self.depth is Depth.FULL or profile.doubts:
            return False
        if clock.monotonic() > profile.next_audit or (profile.has_a_new_size and not self.planner.new_sizes.is_spent()):
            return False
        if (
            profile.answer is None
            and profile.method is not Method.CONTRACTS
            and self.planner.is_replay_due(op, profile)
        ):
            return False
        return not self.checker.needs_the_host(event.arguments, event.device, event.site)

    def _screen(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent, profile: Profile) -> Screen:
        at_once = self._host.heals or self.budget is not None
        waits = event.device.type != "cpu" and not (at_once or devices.is_on_side_stream(event.device))
        # Under a budget most writes go unseen, so no fold is kept.
        folds = None if self._host.heals else Folds() if at_once else self._folds
        keeps = profile.has_a_new_size and not at_once and profile.result_bytes <= LARGEST_KEPT
        profile.has_a_new_size = False
        return Screen(op, args, kwargs, event.host, profile, folds, waits, keeps)

    def _keep_for_the_end(self, screen: Screen, event: OpEvent) -> None:
        if screen.keeps and screen.has_copies and screen.method is not Method.CONTRACTS and not screen.borrowed:
            screen.let_go()
            self._new_sizes.pop(screen.profile, None)
            self._new_sizes[screen.profile] = screen, replace(event, arguments={})
            if len(self._new_sizes) > KEPT_CALLS:
                del self._new_sizes[next(iter(self._new_sizes))]

    def _judge_new_sizes(self) -> None:
        """A sequence may have grown past a threshold since its class of sizes was judged."""
        kept, self._new_sizes = self._new_sizes, {}
        for profile, (screen, event) in kept.items():
            if not profile.is_faulty:
                with guarded(HostState.current(), partial(blind_spots.note, event.op)), hooks.without_versions():
                    self._host.on_its_own(*screen.observed([]), event, profile, ON_A_KEPT_CALL, FIRST_WORK)

    def _wants_an_answer(self, op: Op, profile: Profile, event: OpEvent) -> bool:
        if profile.answer is not None or profile.is_faulty or not profile.is_readable or self.depth is Depth.FULL:
            return False
        if self.planner.is_warming_up and self.budget is None:
            return False
        return describe_op(op).namespace == "aten" and KnownAnswer.can_keep(op, event.arguments)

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

    def _on_the_host(self, held: list[Any], call: Callable[[], Any], event: OpEvent, profile: Profile | None) -> Any:
        started = clock.monotonic()
        result = self._executed(call, event, held)
        if not held:
            return self._closed(None, result, event)
        observation, answer = held[0], held[1] if len(held) > 1 else None
        records_graph = (
            torch.is_grad_enabled() or observation.schema.namespace != "aten"
        )  # custom ops run under no_grad
        with _looking(event):
            observation.finish(result)
            event.memory_problem = self.checker.owners.shared_result(observation.schema, observation.inputs(), result)
            if profile is None or self.depth is Depth.FULL:
                self._judge(observation, result, event, None)
            else:
                self._judge_and_learn(observation, result, event, profile, answer)
            event.seconds = clock.monotonic() - started
            self.faults.follow_unwritten(self.checker, observation, event, result, self.sessions)
            if event.judgement.verdict is not Verdict.BUG and event.site.backward_of is None:
                self.faults.test_derivatives(self.checker, observation, event, result, records_graph, self.sessions)
        return self._closed(observation, result, event)

    def _judge(
        self, observation: Observation, result: Any, event: OpEvent, work: int | None, profile: Profile | None = None
    ) -> None:
        limits = host_limits(work, profile.checks if profile else 0, is_frugal=self.depth is Depth.AUTO)
        if profile is not None and profile.doubts:
            self.checker.forget_witnesses()
            limits, profile.doubts = replace(limits, is_in_doubt=profile.doubts == 1), profile.doubts - 1
        event.judgement, event.reference = self.checker.conclude(observation, result, limits, event)
        event.method = Method.SAMPLE if event.judgement.is_sample else Method.FULL

    def _judge_and_learn(
        self, observation: Observation, result: Any, event: OpEvent, profile: Profile, answer: KnownAnswer | None
    ) -> None:
        started, is_first, is_a_new_size = clock.monotonic(), profile.checks == 1, profile.has_a_new_size
        self.planner.count_warm_up(sum(each.numel() for each in tensors_in([event.arguments, result])))
        is_thorough = (is_first or is_a_new_size or profile.is_faulty or profile.doubts) and self.budget is None
        profile.has_a_new_size = False
        if is_a_new_size:
            self._new_sizes.pop(profile, None)
        self._judge(observation, result, event, FIRST_WORK if is_thorough else SAMPLE_WORK, profile)
        if self.planner.is_warming_up and self.budget is None and not event.judgement.is_sample:
            profile.note_faults(event.judgement, self._host.heals)
            return
        if is_a_new_size and profile.method is not None:
            self.planner.new_sizes.charge(clock.monotonic() - started)
        profile.adopt(observation, result, event.judgement, event.reference, self._host.heals)
        readings = first_readings(profile, event.arguments, result, observation.schema)
        is_high = profile.checksum is not None and readings.get((Gauge.CHECKSUM, 0), 0.0) > profile.checksum.noise
        if event.judgement.is_sample and is_high and observation.has_finite_inputs:
            self._judge(observation, result, event, None)  # the sample may have missed what the checksum sees
            profile.adopt(observation, result, event.judgement, event.reference, self._host.heals)
        if event.judgement.verdict not in (Verdict.BUG, Verdict.UNCHECKED):
            profile.clear(readings)
            if answer is not None and profile.method is not None:
                with suppress(*REFUSALS):  # of the tiled inputs
                    answer.learn(event.host)
                    self.planner.keep(profile, answer)
        self.planner.note_replay(observation.op, profile)
        self.planner.schedule_audit(profile, clock.monotonic() - started)

    def _past_a_screen(self, held: list[Screen], call: Callable[[], Any], event: OpEvent) -> Any:
        result = self._executed(call, event, held)
        for screen in held:
            with _looking(event):
                screen.finish(result)
                event.memory_problem = self.checker.owners.shared_result(screen.schema, screen.inputs(), result)
                self._plan_the_next(screen, event)
                if screen.waits:
                    self._backlog.add(screen, event)
                    return result
                [readings] = readings_of([screen])
                return self._decided(screen, readings, result, event)
        return self._closed(None, result, event)

    def _plan_the_next(self, screen: Screen, event: OpEvent) -> None:
        profile, planner = screen.profile, self.planner
        calls = 1 if self.budget is None else LONGEST_PERIOD
        profile.unanswered += calls
        planner.route(screen.op).until_a_replay -= calls
        if not (self._host.heals or self.budget or self._calls or profile.method is Method.CONTRACTS):
            profile.passes = planner.cadence.calls_until_the_next(*screen.cost) - 1
        if profile.passes and profile.between is None:
            device = str(devices.device_of(tensors_in(screen.result), event.device))
            profile.between = Tally(event.op, device, "", 0, Verdict.ROUNDING, profile.reference, Method.BETWEEN)
        if profile.answer is not None and planner.is_replay_due(screen.op, profile):
            planner.note_replay(screen.op, profile)
            self._replay(profile, profile.answer, event, screen.waits)

    def _replay(self, profile: Profile, answer: KnownAnswer, event: OpEvent, waits: bool) -> None:
        try:
            replayed = Replayed(profile, answer, event.host)
        except REFUSALS:  # as for lack of memory. An audit follows
            self.planner.keep(profile, None)
            profile.doubts, profile.passes = 1, 0
            return
        if waits:
            self._backlog.add(replayed, replace(event, arguments={}))
        else:
            self._host.on_a_replay(replayed, next(readings_of([replayed])), event)

    def settle(self) -> None:
        """Fetches the readings of the calls that wait, and records those calls."""
        self.bypass.count()
        if not self._backlog or not self._backlog.can_be_read:
            return
        waiting, readings, failures = self._backlog.take(), [], list[Judgement]()
        with guarded(HostState.current(), failures.append):
            devices.wait_for_default_streams({event.device for _, event in waiting})
            readings = list(readings_of([screen for screen, _ in waiting]))
        for position, (screen, event) in enumerate(waiting):
            if isinstance(screen, Replayed):
                with guarded(event.host, partial(blind_spots.note, event.op)), hooks.without_versions():
                    if readings:
                        self._host.on_a_replay(screen, readings[position], event)
                continue
            assert isinstance(screen, Screen)
            event.judgement = failures[0] if failures else event.judgement
            with _looking(event), hooks.without_versions():
                if readings:
                    self._decided(screen, readings[position], None, event)
                    continue
            self._closed(None, None, event)

    def _decided(self, screen: Screen, readings: Readings, result: Any, event: OpEvent) -> Any:
        profile = screen.profile
        raised = profile.beyond_their_limits(readings)
        if (Gauge.CHECKSUM, 0) in raised and screen.refold():
            [readings] = readings_of([screen])
            if (raised := profile.beyond_their_limits(readings)) and screen.waits:
                self._host.doubt(profile, event, UNSEEN_WRITE)
                return self._closed(None, result, event)
        is_only_new = not screen.has_copies and all(gauge is Gauge.RANGE for gauge, _ in raised)
        if (not raised or is_only_new) and event.memory_problem is None:
            if raised:
                profile.clear(readings)
            event.judgement, event.reference, profile.false_alarms = profile.presumed, profile.reference, 0
            event.method, event.missable = screen.method, profile.missable
            if screen.is_a_new_size:
                self._keep_for_the_end(screen, event)
            return self._closed(None, result, event)
        started = clock.monotonic()
        observation, copy = self._host.on_a_call(screen, readings, raised, event) or (None, None)
        event.seconds, screen.has_copies = clock.monotonic() - started, False
        healed = self._closed(observation, copy, event)
        if event.healed:
            screen.write_back()
        return healed if Kind.ALIASED_OUTPUT in event.healed else result

    def _report_its_own(self, observation: Observation, event: OpEvent) -> None:
        self.sessions.record_problems(event)
        self.sessions.diagnose(event, partial(fault_of, observation, device=event.device, seconds=event.seconds))

    def _closed(self, observation: Observation | None, result: Any, event: OpEvent) -> Any:
        """Records the call. Returns its result, healed if that is asked for."""
        if observation is not None and event.faults and self._host.heals:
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
