"""What follows from a screen's readings. They only raise suspicion: the host decides."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ulprit.frontends.torch.calls.event import OpEvent
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.contracts.transfers import unreliable_clones
from ulprit.frontends.torch.screening.copies import FAULTY_COPY
from ulprit.frontends.torch.screening.host import FIRST_WORK, REFUSALS, SAMPLE_WORK, Host
from ulprit.frontends.torch.screening.known_answers import KnownAnswer
from ulprit.frontends.torch.screening.profiles import Gauge, Name, Profile, Readings
from ulprit.frontends.torch.screening.screen import Replayed, Screen
from ulprit.session.screens import ON_A_REPEAT, ON_A_REPLAY
from ulprit.verdicts import Cause, Example, Judgement, Kind, Problem, Verdict

DOUBTS = 4  # chosen: calls that the host judges in place of one that it could not
GRAVE_DOUBTS = 128  # chosen: after a wrong replay, since it may take one layer's values to set the fault off
PATIENCE = 2  # chosen: false alarms in a row, after which the host judges only a sample
ON_A_KEPT_CALL = "it was judged at the end of the check, as the latest call of a size that was new"
UNSEEN_WRITE = "its weight was written unseen, before its checksum had been read"
OTHER_SETTINGS = "its screen raised suspicion, but the program had changed a precision setting before that was read"
OF_A_REPLAY = "ulprit's own replay of a call like it, which counts as one call here,"
NO_LATER_CALL = f"{OF_A_REPLAY} gave other bits than earlier, and the check ended before the host judged a later call"
WRONG_REPLAY = f"{OF_A_REPLAY} has changed, and is wrong. Its inputs may be made up, so this alone is not called a bug"
WITHOUT_COPIES = "its screen raised suspicion, but its inputs were gone when that was read. Later calls go to the host"


class Suspicions:
    def __init__(self, host: Host, earlier: Suspicions | None) -> None:
        self._host, self._heals = host, host.sessions.heals
        # Replays that differed and can prove no fault.
        self._unsettled: dict[Profile, OpEvent] = earlier._unsettled if earlier else {}

    def on_a_call(
        self, screen: Screen, readings: Readings, raised: set[Name], event: OpEvent
    ) -> tuple[Any, Any] | None:
        """The program's own call on the screen's copies, and its result. The event has the judgement."""
        profile, gauges = screen.profile, {gauge for gauge, _ in raised}
        if Gauge.COPY_DIFFERS in gauges:
            self.doubt(profile, event, FAULTY_COPY)
            return None
        if not screen.can_be_judged:
            self.doubt(profile, event, OTHER_SETTINGS if screen.has_its_inputs else WITHOUT_COPIES)
            return None
        repeat = screen.observed_repeat() if gauges & {Gauge.REPEAT_DIFFERS, Gauge.REPEAT_GAP} else None
        observation, result = screen.observed([position for gauge, position in raised if gauge is Gauge.INPUT_CHANGED])
        # New values and overflows are no sign of a fault in one place, so a sample will do.
        has_overflowed = readings.get((Gauge.CHECKSUM, 0)) == math.inf and not observation.has_finite_inputs
        is_vague = gauges == {Gauge.RANGE} or has_overflowed or profile.false_alarms >= PATIENCE
        if not is_vague:
            self._host.checker.forget_witnesses()
        self._host.judge(observation, result, event, SAMPLE_WORK if is_vague else None)
        _doubt_the_copies(observation, event, profile)
        is_sound = event.judgement.verdict not in (Verdict.BUG, Verdict.UNCHECKED)
        if is_sound and repeat is not None:
            is_sound = self.on_its_own(*repeat, event, profile, ON_A_REPEAT, SAMPLE_WORK if is_vague else None)
        if repeat is not None and (not profile.varies or not is_sound):  # a kernel has begun to vary
            profile.send_to_the_host(DOUBTS)
        if is_sound:
            profile.clear(readings)
            profile.false_alarms += gauges != {Gauge.RANGE} and not has_overflowed
        profile.adopt(observation, result, event.judgement, event.reference, self._heals)
        return observation, result

    def on_a_replay(self, replayed: Replayed, readings: Readings, event: OpEvent) -> None:
        profile, answer = replayed.profile, replayed.answer
        if profile.answer is not answer:
            return
        if not profile.beyond_their_limits(readings):
            if answer.has_stopped_varying(list(readings.values())):
                self._host.planner.keep(profile, None)  # the next one is held to its bits again
            return
        if readings[Gauge.COPY_DIFFERS, 0]:
            self.doubt(profile, own := replace(event, arguments={}, missable=None), FAULTY_COPY)
            self._host.sessions.record(own)
            return
        self._host.checker.forget_witnesses()
        # Tiled inputs may break what an op takes for granted, so only the program's next calls can prove a fault.
        if replayed.replay.evidence is None or replayed.settings.have_changed:
            self._leave_to_later_calls(answer, profile, event)
        else:
            profile.send_to_the_host(1)
            observation, result = answer.observed(replayed.replay, event.host)
            if not self.on_its_own(observation, result, event, profile, ON_A_REPLAY):
                return
        profile.clear(readings)
        # One that is the same twice in a row was changed by a setting, like the number of threads.
        answer.learn(event.host)
        if not answer.varies and any(Replayed(profile, answer, event.host).readings.values()):
            answer.varies = True
            answer.learn(event.host)

    def _leave_to_later_calls(self, answer: KnownAnswer, profile: Profile, like: OpEvent) -> None:
        """A wrong replay proves no fault, but withholds a pass."""
        example = None
        with suppress(*REFUSALS):
            example = self._error_of_a_replay(answer, profile, like) if answer.survives_tiling else None
        summary = WRONG_REPLAY if example else NO_LATER_CALL
        problem = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, summary, example, cause=Cause.REPLAY)
        event = replace(like, arguments={}, is_recorded=False, missable=None, judgement=Judgement.of(problem))
        profile.send_to_the_host(GRAVE_DOUBTS if example else DOUBTS)
        if example is None:
            self._unsettled[profile] = event
        elif not profile.is_faulty:
            self._host.sessions.record(event)

    def _error_of_a_replay(self, answer: KnownAnswer, profile: Profile, like: OpEvent) -> Example | None:
        observation, result = answer.observed(answer.replayed(like.host, for_the_host=True), like.host)
        problems = self._judged_apart(observation, result, like, profile, FIRST_WORK).judgement.problems
        return next((each.example for each in problems if each.verdict is Verdict.BUG and each.example), None)

    def conclude(self) -> None:
        unsettled, self._unsettled = self._unsettled, {}
        for profile, event in unsettled.items():
            if profile.doubts == DOUBTS and not profile.is_faulty:
                self._host.sessions.record(event)

    def on_a_kept_call(self, screen: Screen, like: OpEvent) -> None:
        """It is the program's own, so a shortcut that is new at its size counts too."""
        profile, (observation, result) = screen.profile, screen.observed([])
        event = self._judged_apart(observation, result, like, profile, FIRST_WORK)
        known = {(each.verdict, each.kind, each.cause) for each in profile.presumed.problems}
        found = (each for each in event.judgement.problems if each.verdict is not Verdict.UNCHECKED)
        new = [each for each in found if (each.verdict, each.kind, each.cause) not in known]
        self._report(observation, event, profile, new, ON_A_KEPT_CALL)

    def on_its_own(
        self, observation: Observation, result: Any, like: OpEvent, profile: Profile, how: str, work: int | None = None
    ) -> bool:
        """Judges a call that is not counted. Says whether it is as good as the earlier ones."""
        event = self._judged_apart(observation, result, like, profile, work)
        bugs = [each for each in event.judgement.problems if each.verdict is Verdict.BUG]
        self._report(observation, event, profile, bugs, how)
        return event.judgement.verdict in (Verdict.EXACT, Verdict.ROUNDING, profile.presumed.verdict)

    def _judged_apart(
        self, observation: Observation, result: Any, like: OpEvent, profile: Profile, work: int | None
    ) -> OpEvent:
        event = replace(like, arguments=observation.arguments, memory_problem=None, healed=set(), is_autocast=False)
        self._host.judge(observation, result, event, work)
        _doubt_the_copies(observation, event, profile)
        return event

    def _report(
        self, observation: Observation, event: OpEvent, profile: Profile, problems: list[Problem], how: str
    ) -> None:
        if problems:
            event.judgement = Judgement.of(*(replace(each, evidence=[*each.evidence, how]) for each in problems))
            profile.note_faults(event.judgement, self._heals)
            self._host.report_its_own(observation, event)

    def doubt(self, profile: Profile, event: OpEvent, reason: str) -> None:
        event.judgement = Judgement.unchecked(Kind.INCONCLUSIVE, reason)
        profile.send_to_the_host(DOUBTS)
        self._host.checker.forget_witnesses()


def _doubt_the_copies(observation: Observation, event: OpEvent, profile: Profile) -> None:
    if event.judgement.verdict is Verdict.BUG and (doubt := unreliable_clones(observation)) is not None:
        event.judgement = doubt
        profile.suspend_screening()
