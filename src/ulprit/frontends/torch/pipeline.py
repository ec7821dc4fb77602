"""The way of one computing call: to the host or past a screen, then into the ledgers, and a fault on to diagnosis."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.containment.failures import OUT_OF_MEMORY, is_out_of_memory
from ulprit.frontends.torch.calls.call_list import CallList
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import Checker
from ulprit.frontends.torch.faults import Faults
from ulprit.frontends.torch.runtime import devices, draining, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import Schema, describe_op
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.frontends.torch.screening.bypass import Bypass
from ulprit.frontends.torch.screening.host import Host, looking
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.planner import Planner, Route
from ulprit.frontends.torch.screening.profiles import Profile
from ulprit.frontends.torch.screening.screen import Screen
from ulprit.frontends.torch.screening.screener import Screener
from ulprit.session import blind_spots
from ulprit.session.event import SKIPPED
from ulprit.session.session import Sessions
from ulprit.settings import Depth
from ulprit.verdicts import Verdict


@dataclass
class _Held:
    """The only references to a check's copies while the program's op runs, so that they can make room for it."""

    screen: Screen | None = None
    observation: Observation | None = None
    answer: KnownAnswer | None = None

    @property
    def can_make_room(self) -> bool:
        """An op with effects cannot be tried again."""
        copies = self.screen or self.observation
        return copies is not None and copies.schema.has_no_effects(copies.arguments)


class Pipeline:
    def __init__(self) -> None:
        self.checker, self.faults, self.planner = Checker(), Faults(), Planner()
        self._calls: CallList | None = None
        self._op_seconds = 0.0
        # While a call is checked, no other thread's op may write its memory or draw from a generator that is rewound.
        self.lock = threading.RLock()
        self.has_collectives = False  # so a stream may be waiting for another rank
        self._report_to(Sessions(), None)

    def _report_to(self, sessions: Sessions, earlier: Screener | None, gathers: bool = True) -> None:
        self.sessions, self.depth, self.budget = sessions, sessions.depth, sessions.budget
        self._host = Host(self.checker, self.planner, sessions)
        self.screener = Screener(self._host, self.drain, earlier)
        self.bypass = Bypass(sessions, self.planner, self._is_clear, gathers)

    def serve(self, sessions: Sessions) -> None:
        self.settle()
        if len(sessions) < len(self.sessions):
            self.screener.conclude()
        goes_on = bool(self.sessions and sessions)  # between two checks the program may have replaced any kernel
        self.planner = self.planner if goes_on else Planner()
        if not self.sessions:
            self.checker.forget_kernels()
            self.faults = Faults()
        self.planner.look_at_the_next_calls()
        file = next((each.calls_file for each in sessions if each.calls_file), None)
        self._calls = None if file is None else self._calls or CallList(file)
        self._report_to(sessions, self.screener if goes_on else None)

    def continue_in_child(self, sessions: Sessions) -> None:
        """The parent settles what waits."""
        self._calls, self.lock = None, threading.RLock()
        self._report_to(sessions, None, gathers=False)  # a fork ends without notice

    def settle(self) -> None:
        """Records every call so far."""
        self.bypass.count()
        self.screener.settle()

    def drain(self, waited: Collection[torch.device]) -> None:
        """Comes before a wait under the lock, and before a check takes its copies: other threads' ops run meanwhile."""
        if self.has_collectives:
            draining.wait_without(self.lock, waited)

    def before_unseen_writes(self, arguments: Any, stays_inside: bool = False) -> None:
        """By work that is no op and takes no lock, like a launch or a collective. Any of its tensors may change."""
        self.checker.other_writers.note_unlocked_work()
        if self.screener.folds or not self.checker.unwritten.is_empty():
            with self.lock:
                self.screener.before_writes(tensors_in(arguments))
                self.checker.unwritten.forget(arguments, stays_inside)

    def _before_writes(self, schema: Schema, arguments: dict[str, Any]) -> None:
        written = arguments if schema.is_collective else [arguments[name] for name in schema.written]
        self.screener.before_writes(tensors_in(written))

    def makes_room_for(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """The program's op has run out of memory. Says whether it is worth another try."""
        has_made_room = False
        with guarded():
            has_made_room = self.screener.let_go()
        if not (has_made_room and hooks.is_operator(op)):
            return False
        return describe_op(op).has_no_effects(describe_op(op).bind(args, kwargs))

    def _is_clear(self, route: Route, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if not self.checker.unwritten.is_empty() and self.checker.unwritten.reaches([args, kwargs]):
            return False
        if self.checker.by_products.may_reach(route.schema.positional):
            return False
        if route.schema.written and self.screener.folds:
            with guarded():
                self._before_writes(route.schema, route.schema.bind(args, kwargs))
        return True

    def computed_nothing(
        self, op: Op, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        if self.planner.route(op).allocates:
            with guarded():
                self._allocated(op, args, kwargs, result)
        elif self.checker.unwritten.has_suspects:
            with guarded(partial(blind_spots.note, schema.name)):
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
        if (budget := self.budget) is None or devices.is_capturing(event.device):
            return self._routed(call, op, args, kwargs, event)
        self.drain([event.device])
        devices.wait_for(tensors_in(event.arguments))  # what is queued there is the program's time
        started, profile = clock.monotonic(), self.planner.profile(op, args, kwargs)
        result = self._routed(call, op, args, kwargs, event)
        budget.charge_to(profile, clock.monotonic() - started - self._op_seconds)
        return result

    def _routed(
        self, call: Callable[[], Any], op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent
    ) -> Any:
        held, profile, is_wanted = _Held(), None, self.sessions.want(event.op)
        with looking(event):
            if self.screener.folds:
                self._before_writes(describe_op(op), event.arguments)
            if self.screener.backlog.is_due:
                self.settle()
            if is_wanted and (self.depth is Depth.AUTO or self.budget is not None):
                profile = self.planner.profile(op, args, kwargs)
                profile.checks += 1
            if self._calls is not None and is_wanted and (profile is None or profile.has_a_new_size):
                self._calls.note(op, event.arguments, event.device)
            if profile is not None and self.screener.takes(op, profile, event):
                held.screen = self.screener.begin(op, args, kwargs, event, profile)
        if held.screen is not None:
            return self._past_a_screen(held, call, event)
        if not is_wanted:
            event.judgement = SKIPPED
        elif not event.judgement.problems:
            with looking(event):
                if not describe_op(op).is_collective:  # the host has to wait anyway
                    self.drain([event.device])
                    if event.device.type != "cpu":
                        self.settle()
                held.observation = self.checker.begin(op, args, kwargs, event.device, event.host)
                if profile is not None and self._host.wants_an_answer(op, profile, event):
                    with suppress(RuntimeError):  # the device lacks memory or an op, and audits take its place
                        held.answer = KnownAnswer(op, args, kwargs)
        return self._on_the_host(held, call, event, profile)

    def _executed(self, call: Callable[[], Any], event: OpEvent, held: _Held) -> Any:
        """The program's own op. If the copies that are `held` for its check leave it no room, they have to go."""
        self.sessions.note_running(event.op)
        started = clock.monotonic()
        try:
            try:
                return call()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and held.can_make_room):
                    raise
            held.screen = held.observation = held.answer = None
            self.screener.let_go()
            event.judgement = OUT_OF_MEMORY
            return call()
        finally:
            if self.budget is not None and not devices.is_capturing(event.device):
                devices.wait_for(tensors_in(event.arguments))
            self._op_seconds = clock.monotonic() - started
            self.sessions.note_running("")

    def _past_a_screen(self, held: _Held, call: Callable[[], Any], event: OpEvent) -> Any:
        result = self._executed(call, event, held)
        if held.screen is None:
            return self._host.closed(None, result, event)
        return self.screener.finish(held.screen, result, event)

    def _on_the_host(self, held: _Held, call: Callable[[], Any], event: OpEvent, profile: Profile | None) -> Any:
        started = clock.monotonic()
        result = self._executed(call, event, held)
        if (observation := held.observation) is None:
            return self._host.closed(None, result, event)
        # Custom ops run under no_grad.
        records_graph = torch.is_grad_enabled() or observation.schema.namespace != "aten"
        with looking(event):
            observation.finish(result)
            event.memory_problem = self.checker.owners.shared_result(observation.schema, observation.inputs(), result)
            if profile is None or self.depth is Depth.FULL:
                self._host.judge(observation, result, event, None)
            else:
                if profile.has_a_new_size:
                    self.screener.new_sizes.pop(profile, None)
                self._host.judge_and_learn(observation, result, event, profile, held.answer)
            event.seconds = clock.monotonic() - started
            self.faults.follow_by_products(self.checker, observation, event, self.sessions)
            self.faults.follow_unwritten(self.checker, observation, event, result, self.sessions)
            if event.judgement.verdict is not Verdict.BUG and event.site.backward_of is None:
                self.faults.test_derivatives(self.checker, observation, event, result, records_graph, self.sessions)
        return self._host.closed(observation, result, event)
