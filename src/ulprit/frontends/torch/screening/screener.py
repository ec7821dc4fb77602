"""A screened call's way: its screen, the wait for its readings, and the plan for the next calls of its signature."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from ulprit.containment import clock
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.runtime import devices, hooks
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.tensors import is_dense, tensors_in
from ulprit.frontends.torch.screening.backlog import Backlog, Waiting
from ulprit.frontends.torch.screening.checksums import Folds
from ulprit.frontends.torch.screening.host import REFUSALS, Host, looking
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.profiles import Gauge, Profile, Readings
from ulprit.frontends.torch.screening.screen import Replayed, Screen
from ulprit.frontends.torch.screening.suspicion import UNSEEN_WRITE, Suspicions
from ulprit.report.ledger import Method, Tally
from ulprit.session import blind_spots
from ulprit.session.cadence import LONGEST_PERIOD
from ulprit.settings import Depth
from ulprit.verdicts import Judgement, Kind, Verdict

# Chosen. Of calls of new sizes that no host has judged: how many are kept, all their bytes, and those of one result.
KEPT_CALLS, KEPT_BYTES, LARGEST_KEPT = 16, 2**27, 2**24
LEAST_ROOM = 2**30  # chosen: bytes, about twice what is kept on a device between calls
LOOK_SECONDS = 0.05  # chosen: between two questions about its memory
UNREAD = Judgement.unchecked(Kind.NOT_OBSERVABLE, "a check ended during a graph capture, before the call was read")


class Screener:
    """It goes on with what an `earlier` one knows of weights. `drain` comes before it waits for devices."""

    def __init__(self, host: Host, drain: Callable[[Collection[torch.device]], None], earlier: Screener | None) -> None:
        self._host, self._planner, self._drain = host, host.planner, drain
        self._suspicions: Suspicions = Suspicions(host, earlier._suspicions if earlier else None)
        self.folds: Folds = earlier.folds if earlier else Folds()
        self.backlog: Backlog = earlier.backlog if earlier else Backlog()
        self.new_sizes: dict[Profile, tuple[Screen, OpEvent]] = earlier.new_sizes if earlier else {}
        self._heals, self._has_a_budget = host.sessions.heals, host.sessions.budget is not None
        self._is_prompt = self._heals or self._has_a_budget  # each screen is read at once, and lets no call pass
        self._full_devices, self._next_look = set[torch.device](), 0.0

    def before_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        weights = [each for each in tensors if is_dense(each) and self.folds.has(each)]
        if any(map(self.backlog.has_borrowed, weights)):
            self.settle()
        for weight in weights:
            self.folds.forget(weight)

    def let_go(self) -> bool:
        """Of all that is kept on a device between calls. Says whether there was anything."""
        had_some = bool(self.backlog or self.new_sizes or self.folds)
        self.settle()
        self.new_sizes.clear()
        self.folds.clear()
        return self._planner.forget_answers() or had_some

    def takes(self, op: Op, profile: Profile, event: OpEvent) -> bool:
        if profile.method is None or self._host.sessions.depth is Depth.FULL or profile.doubts:
            return False
        if clock.monotonic() > profile.next_audit or event.device in self._planner.blind_devices:
            return False
        if profile.has_a_new_size and not self._planner.new_sizes.is_spent():
            return False
        if profile.lacks_an_answer and self._planner.is_replay_due(op, profile):
            return False
        return not self._host.checker.needs_the_host(event.arguments, event.device, event.site)

    def begin(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], event: OpEvent, profile: Profile
    ) -> Screen | None:
        """None leaves the call to the host after all."""
        keeps_nothing = self._is_prompt or self._is_short_of_memory(event.device)
        waits = event.device.type != "cpu" and not (keeps_nothing or devices.is_on_side_stream(event.device))
        if not waits:
            self._drain([event.device])
        # Under a budget most writes go unseen, so no fold is kept.
        folds = None if self._heals else Folds() if keeps_nothing else self.folds
        is_a_new_size = profile.has_a_new_size and not keeps_nothing and profile.result_bytes <= LARGEST_KEPT
        screen = Screen(op, args, kwargs, event.host, profile, folds, waits, is_a_new_size)
        if not screen.keeps_the_aliasing:
            profile.stop_screening()
            return None
        profile.has_a_new_size = False
        return screen

    def _is_short_of_memory(self, device: torch.device) -> bool:
        """Compiled code and draws cannot be tried again once they have run out of it, so room is left beforehand."""
        if device.type == "cpu" or device in self._full_devices or clock.monotonic() < self._next_look:
            return device in self._full_devices
        self._next_look = clock.monotonic() + LOOK_SECONDS
        if (room := devices.memory_beyond_the_peak(device)) is not None and room < LEAST_ROOM:
            self._full_devices.add(device)
            self.let_go()
        return device in self._full_devices

    def finish(self, screen: Screen, result: Any, event: OpEvent) -> Any:
        """Returns the program's result, healed if that is asked for."""
        with looking(event):
            screen.finish(result)
            event.memory_problem = self._host.checker.owners.shared_result(screen.schema, screen.inputs(), result)
            self._plan_the_next(screen, event)
            if screen.waits:
                self.backlog.add(screen, event)
                return result
            [readings] = self._read([screen])
            return self._decided(screen, readings, result, event)
        return self._host.closed(None, result, event)

    def _plan_the_next(self, screen: Screen, event: OpEvent) -> None:
        profile, planner = screen.profile, self._planner
        calls = LONGEST_PERIOD if self._has_a_budget else 1
        profile.unanswered += calls
        planner.route(screen.op).until_a_replay -= calls
        if not self._is_prompt and profile.method is not Method.CONTRACTS:
            profile.passes = planner.cadence.calls_until_the_next(*screen.cost) - 1
        if profile.passes and profile.between is None:
            device = devices.device_of(tensors_in(screen.result), event.device)
            profile.accelerator = None if device.type == "cpu" else device
            profile.between = Tally(event.op, str(device), "", 0, Verdict.ROUNDING, profile.reference, Method.BETWEEN)
        if profile.answer is not None and not profile.lacks_an_answer and planner.is_replay_due(screen.op, profile):
            planner.note_replay(screen.op, profile)
            self._replay(profile, profile.answer, event, screen.waits)

    def _replay(self, profile: Profile, answer: KnownAnswer, event: OpEvent, waits: bool) -> None:
        try:
            replayed = Replayed(profile, answer, event.host)
        except REFUSALS:  # as for lack of memory. An audit follows
            self._planner.keep(profile, None)
            profile.send_to_the_host(1)
            return
        if waits:
            self.backlog.add(replayed, replace(event, arguments={}))
        else:
            self._suspicions.on_a_replay(replayed, self._read([replayed])[0], event)

    def settle(self) -> None:
        """Fetches the readings of the calls that wait, and records those calls."""
        if self.backlog:
            self._drain(self.backlog.devices)
        if not self.backlog or not self.backlog.can_be_read:
            return
        waiting, readings, failures = self.backlog.take(), [], list[Judgement]()
        with guarded(failures.append):
            devices.wait_for_default_streams({event.device for _, event in waiting})
            readings = self._read([screen for screen, _ in waiting])
        for position, (screen, event) in enumerate(waiting):
            event.is_late = True
            if isinstance(screen, Replayed):
                with guarded(partial(blind_spots.note, event.op)), hooks.without_versions():
                    if readings:
                        self._suspicions.on_a_replay(screen, readings[position], event)
                continue
            assert isinstance(screen, Screen)
            event.judgement = failures[0] if failures else event.judgement
            with looking(event), hooks.without_versions():
                if readings:
                    self._decided(screen, readings[position], None, event)
                    continue
            self._host.closed(None, None, event)

    def _read(self, screens: Sequence[Waiting]) -> list[Readings]:
        values = iter(self._planner.read([reading for screen in screens for reading in screen.readings.values()]))
        return [dict(zip(each.readings, islice(values, len(each.readings)), strict=True)) for each in screens]

    def _decided(self, screen: Screen, readings: Readings, result: Any, event: OpEvent) -> Any:
        profile = screen.profile
        raised = profile.beyond_their_limits(readings)
        if (Gauge.CHECKSUM, 0) in raised and screen.refold():
            [readings] = self._read([screen])
            if (raised := profile.beyond_their_limits(readings)) and screen.waits:
                self._suspicions.doubt(profile, event, UNSEEN_WRITE)
                return self._host.closed(None, result, event)
        is_only_new = all(gauge is Gauge.RANGE for gauge, _ in raised)
        if (not raised or (is_only_new and not screen.can_be_judged)) and event.memory_problem is None:
            if raised:  # the next call stands in for it, as far as the time for new sizes goes
                profile.has_a_new_size, profile.passes = True, 0
            event.judgement, event.reference, profile.false_alarms = profile.presumed, profile.reference, 0
            event.method, event.missable = screen.method, profile.missable
            if screen.is_a_new_size:
                self._keep_for_the_end(screen, event)
            return self._host.closed(None, result, event)
        started = clock.monotonic()
        observation, copy = self._suspicions.on_a_call(screen, readings, raised, event) or (None, None)
        event.seconds, screen.has_copies = clock.monotonic() - started, False
        healed = self._host.closed(observation, copy, event)
        if event.healed:
            screen.write_back()
        return healed if Kind.ALIASED_OUTPUT in event.healed else result

    def _keep_for_the_end(self, screen: Screen, event: OpEvent) -> None:
        if screen.keeps and screen.has_copies and screen.method is not Method.CONTRACTS and not screen.borrowed:
            screen.let_go()
            if screen.bytes_kept > KEPT_BYTES:
                return
            self.new_sizes.pop(screen.profile, None)
            self.new_sizes[screen.profile] = screen, replace(event, arguments={}, is_late=True)
            while (
                len(self.new_sizes) > KEPT_CALLS
                or sum(each.bytes_kept for each, _ in self.new_sizes.values()) > KEPT_BYTES
            ):
                del self.new_sizes[next(iter(self.new_sizes))]

    def conclude(self) -> None:
        """At the end of a check. A sequence may have grown past a threshold since its class of sizes was judged."""
        for waiting, event in self.backlog.take():  # only a capture has kept them from being settled
            if isinstance(waiting, Screen):
                self._host.closed(None, None, replace(event, judgement=UNREAD))
            else:
                self._list_as_unread(event)
        kept, self.new_sizes = self.new_sizes, {}
        self._drain({event.device for _, event in kept.values()})
        for profile, (screen, event) in kept.items():
            if profile.is_faulty or not screen.can_be_judged:
                continue
            if devices.is_capturing(event.device):
                self._list_as_unread(event)
            else:
                with guarded(partial(blind_spots.note, event.op)), hooks.without_versions():
                    self._suspicions.on_a_kept_call(screen, event)
        self._suspicions.conclude()

    def _list_as_unread(self, counted: OpEvent) -> None:
        with guarded(partial(blind_spots.note, counted.op)):
            self._host.sessions.record_problems(replace(counted, judgement=UNREAD))
