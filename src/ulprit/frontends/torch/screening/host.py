"""The host's part in an eager call: its judgement, what later screens learn from that, and its record."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ulprit.containment import clock
from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.checker import Checker, host_limits
from ulprit.frontends.torch.experiments.case import fault_of
from ulprit.frontends.torch.healing import healed
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.guard import guarded
from ulprit.frontends.torch.runtime.hooks import Op
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import tensors_in
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.planner import Planner
from ulprit.frontends.torch.screening.profiles import Gauge, Profile
from ulprit.frontends.torch.screening.screen import first_readings
from ulprit.report.ledger import Method
from ulprit.session.session import Sessions
from ulprit.settings import Depth
from ulprit.verdicts import Circumstance, Verdict

# Chosen, in units of an elementwise op's time for one element: beyond these a first call is sampled, and any other.
FIRST_WORK, SAMPLE_WORK = 2**26, 2**24
LARGEST_ANSWER = 2**28  # chosen: bytes of a call's inputs and result, which a replay holds beside the program's
REFUSALS = RuntimeError, IndexError, ValueError


def looking(event: OpEvent) -> AbstractContextManager[None]:
    """A failure in here leaves the call unchecked, unless a fault has been found already."""
    return guarded(event.fail)


@dataclass(frozen=True)
class Host:
    checker: Checker
    planner: Planner
    sessions: Sessions

    @property
    def _is_warming_up(self) -> bool:
        return self.planner.is_warming_up and self.sessions.budget is None

    def wants_an_answer(self, op: Op, profile: Profile, event: OpEvent) -> bool:
        if (
            (profile.answer is not None and not profile.answer.dullness)
            or profile.is_faulty
            or not profile.can_be_screened
        ):
            return False
        if self.sessions.depth is Depth.FULL or self._is_warming_up:
            return False
        return describe_op(op).namespace == "aten" and KnownAnswer.can_keep(op, event.arguments)

    def judge(
        self, observation: Observation, result: Any, event: OpEvent, work: int | None, profile: Profile | None = None
    ) -> None:
        """Gives the event its judgement, of a sample beyond that much work."""
        limits = host_limits(work, profile.checks if profile else 0, is_frugal=self.sessions.depth is Depth.AUTO)
        if profile is not None and profile.doubts:
            self.checker.forget_witnesses()
            limits, profile.doubts = replace(limits, is_in_doubt=profile.doubts == 1), profile.doubts - 1
        limits = replace(limits, is_late=event.is_late)
        event.judgement, event.reference = self.checker.conclude(observation, result, limits, event)
        event.method = Method.SAMPLE if event.judgement.is_sample else Method.FULL

    def judge_and_learn(
        self, observation: Observation, result: Any, event: OpEvent, profile: Profile, answer: KnownAnswer | None
    ) -> None:
        started, is_first, is_a_new_size = clock.monotonic(), profile.checks == 1, profile.has_a_new_size
        is_early = self._is_warming_up
        self.planner.count_warm_up(sum(each.numel() for each in tensors_in([event.arguments, result])))
        is_called_for = is_early or is_first or is_a_new_size or profile.is_faulty or profile.doubts
        is_thorough = is_called_for and self.sessions.budget is None
        profile.has_a_new_size = False
        self.judge(observation, result, event, FIRST_WORK if is_thorough else SAMPLE_WORK, profile)
        if self._is_warming_up and not event.judgement.is_sample:
            profile.note_faults(event.judgement, self.sessions.heals)
            return
        if is_a_new_size and profile.method is not None:
            self.planner.new_sizes.charge(clock.monotonic() - started)
        profile.adopt(observation, result, event.judgement, event.reference, self.sessions.heals)
        readings = first_readings(profile, event.arguments, result, observation.schema)
        is_high = profile.checksum is not None and readings.get((Gauge.CHECKSUM, 0), 0.0) > profile.checksum.noise
        if event.judgement.is_sample and is_high and observation.has_finite_inputs:
            self.judge(observation, result, event, None)  # the sample may have missed what the checksum sees
            profile.adopt(observation, result, event.judgement, event.reference, self.sessions.heals)
        if event.judgement.verdict not in (Verdict.BUG, Verdict.UNCHECKED):
            profile.clear(readings)
            if answer is not None and profile.method is not None:
                self._learn(answer, profile, event)
        self.planner.note_replay(observation.op, profile)
        self.planner.schedule_audit(profile, clock.monotonic() - started)

    def _learn(self, answer: KnownAnswer, profile: Profile, event: OpEvent) -> None:
        if answer.input_bytes + profile.result_bytes > LARGEST_ANSWER:
            return
        with suppress(*REFUSALS):  # of the tiled inputs
            answer.learn(event.host)
            if profile.answer is None or answer.dullness < profile.answer.dullness:
                self.planner.keep(profile, answer)

    def report_its_own(self, observation: Observation, event: OpEvent) -> None:
        self.sessions.record_problems(event)
        self._diagnose(observation, event)

    def _diagnose(self, observation: Observation, event: OpEvent) -> None:
        self.sessions.diagnose(event, partial(fault_of, observation, device=event.device, seconds=event.seconds))

    def closed(self, observation: Observation | None, result: Any, event: OpEvent) -> Any:
        """Records the call. Returns its result, healed if that is asked for."""
        if observation is not None and event.faults and self.sessions.heals:
            result = healed(observation, result, event)
        with looking(event):
            is_followed = any(each.circumstance is Circumstance.ON_MARKERS for each in event.judgement.problems)
            if event.judgement.verdict is Verdict.UNCHECKED and not is_followed:
                self.checker.unwritten.forget(event.arguments)
            if event.device.type == "cpu":
                event.device = devices.device_of(tensors_in(result))
            self.sessions.record(event)
        if not event.is_recorded:
            self.sessions.record(event)
        if observation is not None and event.faults:  # only now, so that the finding outlives a crash in here
            with guarded():
                self._diagnose(observation, event)
        return result
